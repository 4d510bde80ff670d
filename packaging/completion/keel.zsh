#compdef keel
# Completion for zsh. It reads the program's --help, so it knows the flags of any release.

local -a form entries
local help
# The words that choose a help text: the command, a subcommand, and a flag that changes its form.
((CURRENT > 2)) && [[ $words[2] != help ]] && form=($words[2])
((CURRENT > 3)) && [[ $words[2] == gate ]] && form+=($words[3])
form+=(${^${(M)${words[1,CURRENT-1]%%=*}:#--(url|llama-cpp)}}=-)
help=$(${~words[1]} $form --help 2>/dev/null)

if [[ $PREFIX == -* ]]; then
    entries=(--help ${(f)"$(sed -nE 's/^  (-[a-z-]+)( [A-Z][^ ]*)? +/\1:/p' <<<$help)"})
    entries+=($(grep -oE -- '--[a-z-]+ [A-Z]+ --help|--version' <<<$help | cut -d ' ' -f 1))
    _describe option entries
elif [[ $help == *"COMMAND "*"[arguments]"* ]]; then
    entries=(${(f)"$(sed -nE '/^  keel /d; s/^  ([a-z]+).*  +/\1:/p' <<<$help)"})
    _describe command entries
else
    _files
fi
