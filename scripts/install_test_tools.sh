#!/bin/sh
# Installs what the tests need and pip does not bring. With --lab, only what labs/fabric.sh needs.
# With --verbs, also what labs/softroce.sh does.
set -eu

missing=""
PATH=$PATH:/usr/sbin:/sbin
program() { command -v "$1" >/dev/null || missing="$missing $2"; }
header() { echo "#include <$1>" | c++ -E -x c++ - >/dev/null 2>&1 || missing="$missing $2"; }

program tc iproute2
if [ "${1:-}" != --lab ]; then
  header doctest/doctest.h doctest-dev
  header infiniband/verbs.h libibverbs-dev
  program openssl openssl
  { command -v chromium-browser || command -v google-chrome; } >/dev/null || program chromium chromium
fi
if [ "${1:-}" = --verbs ]; then
  program qemu-system-x86_64 qemu-system-x86
  program busybox busybox-static
  program depmod kmod
  program ib_write_bw perftest
  [ -e /etc/libibverbs.d/rxe.driver ] || missing="$missing ibverbs-providers"
fi
[ -n "$missing" ] || exit 0

if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
  apt-get update -qq
  # shellcheck disable=SC2086
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq $missing >/dev/null
else
  echo "This needs more packages. On Debian: sudo apt-get install$missing" >&2
  exit 1
fi
