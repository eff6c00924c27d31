#!/bin/sh
# Installs redis-server with the system's package manager, unless it is there.
set -eu

has() { command -v "$1" >/dev/null 2>&1; }
as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }

if has redis-server; then exit 0; fi

echo "The tests need redis-server. Installing it."
if has apt-get; then
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq redis-server
elif has dnf; then
    as_root dnf install -y -q /usr/bin/redis-server
elif has zypper; then
    as_root zypper --non-interactive install redis
elif has pacman; then
    as_root pacman -S --noconfirm redis
fi

if ! has redis-server; then
    echo "Could not install redis-server. Put it on PATH, and run this again." >&2
    exit 1
fi
