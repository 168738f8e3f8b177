#!/bin/bash
# Installs the S3 server that tests use into the given folder, unless `weed` is there or on the PATH.
set -eu
[ -x "$1/bin/weed" ] || command -v weed >/dev/null && exit 0
for installer in micromamba mamba conda; do
  if command -v $installer >/dev/null; then
    exec $installer create --yes --quiet --prefix "$PWD/$1" --override-channels --channel conda-forge seaweedfs
  fi
done
echo "SeaweedFS is not installed, and there is no micromamba or conda to install it: S3 tests will be skipped." >&2
