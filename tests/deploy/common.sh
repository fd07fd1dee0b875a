# What the tests of packages and containers share. Each takes the binary to test as its argument.
# shellcheck shell=bash
set -euo pipefail

checkout=$(realpath "$(dirname "$0")/../..")
work=$(mktemp --directory)
chmod 755 "$work"
# Names what this run makes in Docker.
export run=syncline-test-$$

step() {
    echo "[${SECONDS}s] $*"
}

fail() {
    echo "FAILED: $*" >&2
    exit 1
}

# Usage: eventually WHAT COMMAND..
eventually() {
    local deadline=$((SECONDS + 180))
    until "${@:2}" >"$work/last" 2>&1; do
        [ $SECONDS -lt $deadline ] || fail "it never came about that $1: $(cat "$work/last")"
        sleep 1
    done
    step "$1"
}

# Usage: prints PATTERN COMMAND..
prints() {
    local text
    text=$("${@:2}") && grep --extended-regexp --quiet "$1" <<<"$text" && return
    echo "no line matches $1 in: $text" >&2
    return 1
}

# A test defines `tidy`, and `explain` for when it fails.
finish() {
    local status=$?
    set +e
    [ $status -eq 0 ] || explain
    tidy >/dev/null 2>&1
    rm -rf "$work"
    step "$(basename "$0"): $((status == 0)) passed, $((status != 0)) failed"
    exit $status
}
trap finish EXIT
cd "$checkout"
