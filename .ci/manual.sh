#!/bin/sh
# Installs jq, which the manual's commands use, and the compilers for our kernels and for torch's.
set -eu
command -v jq >/dev/null && command -v g++ >/dev/null && exit 0
export DEBIAN_FRONTEND=noninteractive
apt-get update -qq
apt-get -o DPkg::Lock::Timeout=300 install -y -qq --no-install-recommends jq g++ >/dev/null
