#!/bin/sh
# Installs a system package. Its names follow, for apt, dnf, zypper and pacman.
set -eu

has() { command -v "$1" >/dev/null 2>&1; }
as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }

echo "This needs $1. Installing it."
if has apt-get; then
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$1"
elif has dnf; then
    as_root dnf install -y -q "$2"
elif has zypper; then
    as_root zypper --non-interactive install "$3"
elif has pacman; then
    as_root pacman -S --noconfirm "$4"
else
    echo "Found no package manager. Install $1, and run this again." >&2
    exit 1
fi
