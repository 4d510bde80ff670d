# Completion for bash. It reads the program's --help, so it knows the flags of any release.

_keel() {
    local current=$2 previous=$3 form=() word help words
    local keel=${1/#\~\//$HOME/}
    # The words that choose a help text: the command, a subcommand, and a flag that changes its form.
    if ((COMP_CWORD > 1)) && [[ ${COMP_WORDS[1]} != help ]]; then form=("${COMP_WORDS[1]}"); fi
    if ((COMP_CWORD > 2)) && [[ ${COMP_WORDS[1]} == gate ]]; then form+=("${COMP_WORDS[2]}"); fi
    for word in "${COMP_WORDS[@]:0:COMP_CWORD}"; do
        case $word in --url | --llama-cpp) form+=("$word=-") ;; esac
    done
    help=$("$keel" "${form[@]}" --help 2>/dev/null)

    if [[ $current == -* ]]; then
        words=$(grep -oE -- '^  -[a-z-]+|--[a-z-]+ [A-Z]+ --help|--version' <<<"$help")
        words="--help $(awk '{ print $1 }' <<<"$words")"
    elif [[ $help == *"COMMAND "*"[arguments]"* ]]; then
        words=$(awk '/^  [a-z]/ { print $1; found = 1; next } found { exit }' <<<"$help")
    else # a value that the help lists, as in "--device NAME   auto, cpu or cuda"
        words=$(awk -v flag="$previous" '$1 == flag && $2 == "NAME" && $3 ~ /,$/ {
            $1 = $2 = ""; gsub(/,| or /, " "); print }' <<<"$help")
    fi
    mapfile -t COMPREPLY < <(compgen -W "$words" -- "$current")
}

complete -o default -F _keel keel
