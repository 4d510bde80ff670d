#!/usr/bin/env bash
# Usage: write-man-page.sh KEEL FILE
# Writes the man page from what the program's --help says, so that the two cannot differ.
set -euo pipefail
keel=$1
file=$2

# Prints a command's help, and then that of its subcommands or of the other forms that it names.
describe() {
    local help form
    help=$("$keel" "$@" --help)
    echo "$help"
    if [[ ${help%%$'\n'*} == *SUBCOMMAND* ]]; then
        for form in $(names_in "$help"); do "$keel" "$@" "$form" --help; done
    fi
    sed "s/'/\n/g" <<<"$help" | sed -n "s/^keel $1 \(--.*\) --help$/\1/p" |
        while read -ra form; do "$keel" "$@" "${form[@]}" --help; done
}

# The first column of the first table in a help text.
names_in() {
    awk '/^  [a-z]/ { print $1; found = 1; next } found { exit }' <<<"$1"
}

help=$("$keel" --help)
{
    echo "$help"
    for command in $(names_in "$help"); do describe "$command"; done
} | awk -v version="$("$keel" --version)" -f "$(dirname "$0")/help-to-man.awk" >"$file.part"
mv "$file.part" "$file"
