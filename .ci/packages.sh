#!/bin/sh
# Installs what the tests need of Debian: the dashboard's browser, PostgreSQL's server (the tests start their own, on
# loopback), jq for the manual's commands, and the compilers for our kernels and for torch's.
set -eu

missing=
command -v chromium >/dev/null || missing="chromium fonts-dejavu-core"
command -v jq >/dev/null || missing="$missing jq"
command -v g++ >/dev/null || missing="$missing g++"
ls /usr/lib/postgresql/*/bin/initdb >/dev/null 2>&1 || missing="$missing postgresql"
[ -n "$missing" ] || exit 0

export DEBIAN_FRONTEND=noninteractive
apt-get -o DPkg::Lock::Timeout=300 update -qq
apt-get -o DPkg::Lock::Timeout=300 install -y -qq --no-install-recommends $missing >/dev/null
