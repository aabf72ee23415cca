#!/usr/bin/env bash
# Sets up and controls the job on one host, in a folder with the files that hosts.py packs.
# It knows nothing of how the host was made.
set -euo pipefail
cd "$(dirname "$0")"
PATH="$PWD/venv/bin:$PATH:$HOME/.local/bin"

this_boot() { cat /proc/sys/kernel/random/boot_id; }

# After a reboot, the job's number may belong to another process.
is_running() { [ -e pid ] && [ ! -e status ] && [ "$(cat boot)" = "$(this_boot)" ] && kill -0 "$(cat pid)" 2>/dev/null; }

case "$1" in
install)
  [ ! -e installed ] || exit 0
  trap 'rm -f credentials.env' ERR # a TPU of the user's own outlives a failed launch
  mkdir -p code
  tar -xzf code.tar.gz -C code
  python='' package='' extras='' released_before='' cache=''
  # shellcheck source=/dev/null
  . ./install.env
  if [[ $cache == /* ]]; then
    mkdir -p "$cache" 2>/dev/null || sudo install -d -o "$(id -un)" "$cache"
  fi
  command -v uv >/dev/null || python3 -m pip install --quiet --user uv==0.14.0
  uv venv --quiet --clear --python "$python" venv
  uv pip install --quiet --python venv --constraints versions.txt \
    --exclude-newer "$released_before" "${package}[$extras]"
  touch installed
  ;;
start)
  # The token lives on only in the job's environment. Each start brings it anew.
  if [ -e credentials.env ]; then
    # shellcheck source=/dev/null
    . ./credentials.env
    rm credentials.env
  fi
  if is_running; then exit 0; fi
  rm -f pid status
  this_boot >boot
  setsid bash host.sh supervise </dev/null >>log 2>&1 &
  until [ -s pid ]; do sleep 0.1; done
  ;;
supervise)
  (cd code && PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1 exec bash ../job.sh) &
  echo $! >pid
  code=0
  wait $! || code=$?
  echo "$code" >status.partial
  mv status.partial status
  ;;
status)
  if is_running; then
    echo job=running
  elif [ -e pid ]; then
    [ -e status ] || sleep 2 # the job may have ended this instant
    echo "job=$(cat status 2>/dev/null || echo lost)"
  else
    echo job=new
  fi
  ;;
stop)
  if is_running; then kill -TERM "$(cat pid)" || true; fi
  for _ in $(seq 1500); do
    is_running || break
    sleep 0.2
  done
  if is_running; then kill -KILL "$(cat pid)" || true; fi
  ;;
leads)
  [ "$(grep -aE '^This host is process [0-9]+[.]$' log | tail -n 1)" = 'This host is process 0.' ]
  ;;
log)
  echo
  echo "log=$(tail -c "+$(($2 + 1))" log 2>/dev/null | base64 -w0)"
  ;;
last-words)
  if [ -e status ] && [ "$(cat status)" != 0 ]; then tail -n 20 log | sed "s/^/$(hostname): /"; fi
  ;;
esac
