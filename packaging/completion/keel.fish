# Completion for fish. It reads the program's --help, so it knows the flags of any release.

function __keel_candidates
    set -l words (commandline -opc)
    # The words that choose a help text: the command, a subcommand, and a flag that changes its form.
    set -l form (string match -v -- help $words[2])
    test "$words[2]" = gate; and set -a form $words[3]
    set -a form (string replace -rf -- '^(--url|--llama-cpp)(=.*)?$' '$1=-' $words)
    set -l help ($words[1] $form --help 2>/dev/null)

    if string match -q -- '-*' (commandline -ct)
        echo --help
        string match -ra -- '--[a-z-]+(?= [A-Z]+ --help)|--version' $help
        string replace -rf -- '^  (-[a-z-]+)( [A-Z]\S*)? +' '$1\t' $help
    else if string match -q -- '*COMMAND *[arguments]' $help
        string replace -rf -- '^  (?!keel )([a-z]+).*  +' '$1\t' $help
    else
        __fish_complete_path (commandline -ct)
    end
end

complete keel --no-files --arguments '(__keel_candidates)'
