#!/bin/sh
# Installs the programs that the tests run, where that needs no password.

# Debian has no S3 server and no RTSP server.
if [ ! -e .work/programs/bin/mediamtx ] && command -v micromamba >/dev/null; then
    micromamba create --yes --quiet --prefix "$PWD/.work/programs" --channel conda-forge seaweedfs mediamtx
fi

missing=""
for program in redis-server prometheus haproxy chromium mbpoll curl openssl git; do
    command -v "$program" >/dev/null || missing="$missing $program"
done
command -v cjpeg >/dev/null || missing="$missing libjpeg-turbo-progs"
command -v arv-tool-0.8 >/dev/null || missing="$missing aravis-tools-cli"
command -v mosquitto >/dev/null || [ -e /usr/sbin/mosquitto ] || missing="$missing mosquitto"
command -v initdb >/dev/null || ls /usr/lib/postgresql/*/bin/initdb >/dev/null 2>&1 || missing="$missing postgresql"
[ -z "$missing" ] && exit 0

[ "$(id -u)" = 0 ] && sudo="" || sudo="sudo -n"
# The names are meant to split into words.
# shellcheck disable=SC2086
if command -v apt-get >/dev/null && $sudo true 2>/dev/null; then
    $sudo apt-get update -qq
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing && exit 0
elif command -v brew >/dev/null; then
    brew install $(echo $missing | sed 's/redis-server/redis/; s/chromium//; s/mbpoll//; s/aravis-tools-cli//; s/libjpeg-turbo-progs/jpeg-turbo/') && exit 0
fi
echo "Missing:$missing. Tests that need them are skipped (in CI they fail)." >&2
