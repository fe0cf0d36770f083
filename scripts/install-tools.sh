#!/usr/bin/env bash
# Installs whichever of the programs that the tests run are missing, from Debian's packages or
# conda-forge's. It starts no service: each test runs its own servers.
set -euo pipefail
cd "$(dirname "$0")/.."

# The same places as in tests/support/programs.py.
PATH="$PWD/.tools/conda/bin:$PATH:$(printf '%s:' /usr/lib/postgresql/*/bin)/usr/sbin"

#  program           Debian              conda-forge         Homebrew
TOOLS='
  redis-server       redis-server        redis-server        redis
  postgres           postgresql          postgresql          postgresql
  pgbouncer          pgbouncer           pgbouncer           pgbouncer
  prometheus         prometheus          prometheus          prometheus
  promtool           prometheus          prometheus          prometheus
  faketime           faketime            libfaketime         libfaketime
  git                git                 git                 git
  kubectl            kubernetes-client   kubernetes-client   kubernetes-cli
  node               nodejs              nodejs              node
  npm                npm                 nodejs              node
  go                 golang-go           go                  go
  protoc-gen-go      protoc-gen-go       protoc-gen-go       protoc-gen-go
  protoc-gen-go-grpc protoc-gen-go-grpc  protoc-gen-go-grpc  protoc-gen-go-grpc
'

have() { command -v "$1" >/dev/null; }

missing=() debian=() conda=() brew=()
while read -r program from_debian from_conda from_brew; do
  if [[ -n $program ]] && ! have "$program"; then
    missing+=("$program") debian+=("$from_debian") conda+=("$from_conda") brew+=("$from_brew")
  fi
done <<<"$TOOLS"

install_from_debian() {
  # Debian starts a service as it installs it, unless this file forbids that.
  policy=/usr/sbin/policy-rc.d
  if [[ ! -e $policy ]]; then
    trap '$as_root rm -f $policy' EXIT
    printf '#!/bin/sh\nexit 101\n' | $as_root install -m 755 /dev/stdin $policy
  fi
  $as_root apt-get update -qq
  $as_root env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq --yes --no-install-recommends "${debian[@]}"
  # Nor should they start at the next boot.
  if [[ -d /run/systemd/system ]]; then
    for package in "${debian[@]}"; do
      case $package in
        redis-server | postgresql | pgbouncer | prometheus) $as_root systemctl disable "$package" ;;
      esac
    done
  fi
}

as_root=$([[ $EUID == 0 ]] || echo sudo)
can_be_root() { [[ $EUID == 0 ]] || { have sudo && { [[ -t 0 ]] || sudo -n true 2>/dev/null; }; }; }

# With these the Go example builds offline. Without them Go downloads its modules.
# gRPC's package would settle for protobuf 1.3, which panics on a oneof in current stubs.
if have apt-get && can_be_root; then
  for package in golang-google-grpc-dev golang-github-golang-protobuf-1-5-dev; do
    if [[ $(dpkg-query --show --showformat '${db:Status-Status}' $package 2>&1) != installed ]]; then
      missing+=("$package") debian+=("$package")
    fi
  done
fi
# Under root, the Dockerfile's test needs a Python that another user can run.
if have apt-get && [[ $EUID == 0 ]] && ! /usr/bin/python3 -c 'import ensurepip' 2>/dev/null; then
  missing+=(python3-venv) debian+=(python3-venv)
fi

[[ ${#missing[@]} == 0 ]] && exit
echo "The tests need: ${missing[*]}" >&2

if have apt-get && can_be_root; then
  install_from_debian
elif manager=$(type -P micromamba mamba conda | head -n 1 || true) && [[ -n $manager ]]; then
  verb=$([[ -d .tools/conda ]] && echo install || echo create)
  "$manager" "$verb" --yes --prefix "$PWD/.tools/conda" --override-channels -c conda-forge "${conda[@]}"
else
  echo "Run this, then try again:" >&2
  if have apt-get; then
    echo "  sudo apt-get install --no-install-recommends ${debian[*]}" >&2
  elif have brew; then
    echo "  brew install ${brew[*]}" >&2
  else
    echo "  conda create --prefix .tools/conda -c conda-forge ${conda[*]}" >&2
  fi
  exit 1
fi
