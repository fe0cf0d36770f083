#!/usr/bin/env bash
# Installs whichever of the programs that the tests run are missing, from Debian's packages or
# conda-forge's. It starts no service: each test runs its own servers.
# Without --all, it installs only Redis and Postgres. With --venv, it installs only Debian's
# python3-venv, without which Debian's Python makes no environment.
set -euo pipefail
cd "$(dirname "$0")/.."

# A dash means that Debian's is too old.
#  program           Debian              conda-forge         Homebrew
TOOLS='
  redis-server       redis-server        redis-server        redis
  postgres           postgresql          postgresql          postgresql
'
OTHER_TOOLS='
  pgbouncer          pgbouncer           pgbouncer           pgbouncer
  prometheus         prometheus          prometheus          prometheus
  promtool           prometheus          prometheus          prometheus
  faketime           faketime            libfaketime         libfaketime
  nginx              nginx               nginx               nginx
  mariadbd           mariadb-server      mariadb             mariadb
  nats-server        nats-server         nats-server         nats-server
  chromium           chromium            chromium            chromium
  curl               curl                curl                curl
  git                git                 git                 git
  python3.14         -                   python=3.14         python@3.14
  node               nodejs              nodejs              node
  npm                npm                 nodejs              node
  javac              default-jdk-headless openjdk            openjdk
  mvn                maven               maven               maven
  go                 -                   go                  go
'
# Debian has no API server, so the manifests meet one only where conda-forge's is known to install.
KUBERNETES_TOOLS='
  kube-apiserver     -                   kubernetes-server=1.34,kubernetes-client=1.34 -
  etcd               -                   etcd                -
'

have() { command -v "$1" >/dev/null; }

DEBIAN_ONLY=()
case ${1:-} in
  --venv) TOOLS='' DEBIAN_ONLY=(python3-venv) ;;
  --all)
    TOOLS+=$OTHER_TOOLS
    DEBIAN_ONLY=(buildah debootstrap) # These build the image, and its base.
    if [[ $(uname -sm) == 'Linux x86_64' ]] && { have micromamba || have mamba || have conda; }; then
      TOOLS+=$KUBERNETES_TOOLS
    fi
    ;;
esac
POLICY=/usr/sbin/policy-rc.d

# Lists what is missing, by each registry's names. It looks where tests/support/programs.py does.
survey() {
  local places
  places="$PWD/.tools/conda/bin:$PATH:$(printf '%s:' /usr/lib/postgresql/*/bin)/usr/sbin"
  missing=() debian=() conda=() brew=()
  while read -r program from_debian from_conda from_brew; do
    if [[ -n $program ]] && ! PATH=$places have "$program"; then
      IFS=, read -ra packages <<<"$from_conda"
      missing+=("$program") conda+=("${packages[@]}") brew+=("$from_brew")
      [[ $from_debian == - ]] || debian+=("$from_debian")
    fi
  done <<<"$TOOLS"
}

install_from_debian() {
  local package known=()
  for package in "${DEBIAN_ONLY[@]}"; do
    [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>&1) == installed ]] || debian+=("$package")
  done
  [[ ${#debian[@]} == 0 ]] && return
  echo "Installing what the tests need: ${debian[*]}" >&2

  # Debian starts a service as it installs it, unless this file forbids that.
  if [[ ! -e $POLICY ]]; then
    trap '$as_root rm -f $POLICY' EXIT
    printf '#!/bin/sh\nexit 101\n' | $as_root tee $POLICY >/dev/null
    $as_root chmod 755 $POLICY
  fi
  $as_root apt-get update -qq
  # Not every release has them all.
  for package in "${debian[@]}"; do
    [[ -z $(apt-cache madison "$package") ]] || known+=("$package")
  done
  $as_root env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq --yes --no-install-recommends "${known[@]}"

  # Nor should the services start at the next boot.
  [[ -d /run/systemd/system ]] || return 0
  for package in "${known[@]}"; do
    case $package in
      redis-server | postgresql | pgbouncer | prometheus | nginx | mariadb-server | nats-server)
        $as_root systemctl disable "${package/mariadb-server/mariadb}" ;;
    esac
  done
}

as_root=$([[ $EUID == 0 ]] || echo sudo)
can_be_root() { [[ $EUID == 0 ]] || { have sudo && { [[ -t 0 ]] || sudo -n true 2>/dev/null; }; }; }

survey
if have apt-get && can_be_root; then
  install_from_debian
  survey
fi
[[ ${#missing[@]} == 0 ]] && exit

echo "The tests need: ${missing[*]}" >&2
for manager in micromamba mamba conda; do
  if have $manager; then
    verb=$([[ -d .tools/conda ]] && echo install || echo create)
    $manager "$verb" --yes --prefix "$PWD/.tools/conda" --override-channels -c conda-forge "${conda[@]}"
    exit
  fi
done

echo "Run this, then try again:" >&2
if have apt-get && ! can_be_root; then
  echo "  sudo $0 $*" >&2
elif have brew; then
  echo "  brew install ${brew[*]}" >&2
else
  echo "  conda create --prefix .tools/conda -c conda-forge ${conda[*]}" >&2
fi
exit 1
