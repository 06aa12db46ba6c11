#!/bin/sh
# Installs what the tests need and pip does not bring: doctest, a browser for the HTML report, and
# iproute2 for labs/fabric.sh.
set -eu

missing=""
echo '#include <doctest/doctest.h>' | c++ -E -x c++ - >/dev/null 2>&1 || missing="doctest-dev"
{ command -v chromium || command -v chromium-browser || command -v google-chrome; } >/dev/null ||
  missing="$missing chromium"
PATH=$PATH:/usr/sbin:/sbin command -v tc >/dev/null || missing="$missing iproute2"
[ -n "$missing" ] || exit 0

if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
  apt-get update -qq
  # shellcheck disable=SC2086
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq $missing >/dev/null
else
  echo "The tests need these packages. On Debian: sudo apt-get install $missing" >&2
  exit 1
fi
