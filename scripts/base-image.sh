#!/bin/sh
# Makes a store for buildah, in the folder that is named, with one image: Debian and its Python.
# The tests build kvrelay's images on it, and so pull nothing.
set -eu

work="$(realpath -m "$1").part"
apart() { unshare --mount "$@"; }
store() { apart buildah --root "$work/store" --runroot "$work/run" --storage-driver overlay "$@"; }

rm -rf "$work"
mkdir "$work"
apart debootstrap --variant=minbase --include=ca-certificates,g++,libnuma1,python3-dev,python3-venv \
    bookworm "$work/tree" >/dev/null
rm -rf "$work"/tree/var/cache/apt/archives/*.deb "$work"/tree/usr/share/doc "$work"/tree/usr/share/locale
# As in Python's and vLLM's images, pip installs in /usr/local.
chroot "$work/tree" python3 -m venv /usr/local

base=$(store from scratch)
store add --quiet "$base" "$work/tree" /
store config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin \
    --env PIP_NO_INDEX=1 --env PIP_FIND_LINKS=/wheels "$base"
store commit --quiet --format docker --rm "$base" python-base
mv "$work/store" "$1"
rm -rf "$work"
