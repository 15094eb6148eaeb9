# Sourced by the scripts that put a server's programs in a folder, leaving the system's packages alone.
# Such a script takes DIR [SUITE]. With a Debian suite it is that build; with none, the first one in reach:
# the system's, this machine's Debian packages, or Homebrew's.
set -euo pipefail
mkdir -p "${1:?usage: $(basename "$0") DIR [SUITE]}"
dir=$(cd "$1" && pwd)
suite=${2:-}

# usage: fetch_server DEBIAN_PACKAGE HOMEBREW_FORMULA PROGRAM...
fetch_server() {
  local package=$1 formula=$2 main=${!#} program found
  shift 2
  [ ! -x "$dir/$main" ] || return 0 # the last program to be placed, so that a run cut short is done again
  if [ -z "$suite" ] && found=$(locate "$main" "$PATH" ""); then
    # Companions stand beside the real file, which may have another name: redis-server is a link to redis-check-rdb.
    for program; do
      if [ "$program" = "$main" ]; then ln -sf "$found" "$dir/"
      else ln -sf "$(dirname "$(readlink -f "$found")")/$program" "$dir/"; fi
    done
  elif command -v apt-get >/dev/null; then
    unpack "$package"
    for program; do wrap "$program"; done
  elif [ -z "$suite" ] && command -v brew >/dev/null; then
    brew install "$formula"
    for program; do ln -sf "$(brew --prefix "$formula")/bin/$program" "$dir/"; done
  else
    echo "Found no $main, and neither apt-get nor Homebrew to fetch it with. Install it and put it on PATH." >&2
    exit 1
  fi
}

# usage: locate PROGRAM FIRST_PATH ROOT. Debian keeps servers off a user's PATH.
locate() {
  local path=$2 folder
  for folder in "$3/usr/sbin" "$3"/usr/lib/postgresql/*/bin; do path=$path:$folder; done
  PATH=$path type -P "$1"
}

unpack() {
  local apt mirror packages deb
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  mkdir -p "$work/lists/partial" "$work/cache"
  apt=(apt-get -qq -o Dir::State::lists="$work/lists" -o Dir::Cache="$work/cache"
       -o Acquire::Languages=none -o APT::Sandbox::User="$(id -un)")
  if [ -n "$suite" ]; then
    mirror=$(apt-get update --print-uris | sed -n "s#^'\(.*\)/dists/[a-z]*/InRelease'.*#\1#p" | sed -n 1p)
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main" >"$work/sources.list"
    apt+=(-o Dir::Etc::sourcelist="$work/sources.list" -o Dir::Etc::sourceparts=-)
  fi
  "${apt[@]}" update
  # Of all that an empty machine would need: the server's own packages, and the libraries missing here.
  # LLVM and Perl are large, and serve only Postgres's JIT and Debian's cluster tools.
  : >"$work/status"
  packages=$("${apt[@]}" -o Dir::State::status="$work/status" --simulate --no-install-recommends install "$1" |
    while read -r action name _; do
      [ "$action" = Inst ] || continue
      case $name in
        *llvm* | libz3* | *perl* | *-common | *-client-* | *-jit) ;;
        "${1%-server}"*) echo "$name" ;;
        lib*) dpkg-query -Wf '${db:Status-Status}\n' "$name" 2>/dev/null | grep -qx installed ||
                [ "${self_contained:-}" ] || echo "$name" ;;
      esac
    done)
  # shellcheck disable=SC2086
  (cd "$work" && "${apt[@]}" download $packages)
  for deb in "$work"/*.deb; do dpkg -x "$deb" "$dir/unpacked"; done
}

# A launcher with relative paths, so that the folder can be moved or copied.
wrap() {
  local program libraries="" folder
  program=$(locate "$1" "$dir/unpacked/usr/bin" "$dir/unpacked")
  for folder in "$dir"/unpacked/{usr/,}lib/*-linux-*; do
    [ ! -d "$folder" ] || libraries=$libraries${libraries:+:}\$here${folder#"$dir"}
  done
  rm -f "$dir/$1"
  cat >"$dir/$1" <<END
#!/bin/sh
here=\$(dirname "\$(readlink -f "\$0")")
export LD_LIBRARY_PATH="$libraries"
exec "\$here${program#"$dir"}" "\$@"
END
  chmod +x "$dir/$1"
}
