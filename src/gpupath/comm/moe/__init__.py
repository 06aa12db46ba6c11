"""Dispatch and combine for mixtures of experts, in two modes. docs/moe.md is the manual."""
