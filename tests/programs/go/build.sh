#!/bin/sh
# Builds the scenarios as $OUT for $ARCH. Usage: build.sh (1.19 | 1.26) (pure | cgo) [FLAGS OF go build]
set -eu
case $1 in
1.19) go=/usr/lib/go-1.19/bin/go ;;
*) go=${STACKSLICE_TOOLS:-$HOME/.cache/stackslice/conda}/go-$1/bin/go ;;
esac
case $2 in
cgo) export CGO_ENABLED=1 CC="${CROSS}gcc" ;;
*) export CGO_ENABLED=0 CC=gcc ;;
esac
case $ARCH in
aarch64) export GOARCH=arm64 ;;
*) export GOARCH=amd64 ;;
esac
shift 2
cd "$(dirname "$0")"
exec "$go" build -buildvcs=false -o "$OUT" "$@"
