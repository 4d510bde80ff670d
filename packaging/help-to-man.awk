# Turns `keel --help`, followed by each command's help, into a man page.

function escaped(text) {
    gsub(/\\/, "\\e", text)
    gsub(/-/, "\\-", text)
    gsub(/'/, "\\(aq", text)
    return "\\&" text
}

# Ends a paragraph, table or group of flags. A long group that came before is only named.
function flush() {
    if (!lines) return
    if (lines > 2 && body in first_use) {
        body = ".IP\nAs for \\fB" first_use[body] "\\fR.\n"
    } else if (is_group) {
        first_use[body] = command
    }
    printf ".PP\n%s%s%s", title, body, in_table ? ".fi\n" : ""
    title = body = ""
    lines = is_group = in_table = 0
}

BEGIN {
    print ".TH KEEL 1 \"\" \"" version "\" \"User Commands\""
    print ".nh\n.ad l"
}

NR == 1 {
    sub(/^Keel: /, "")
    sub(/\.$/, "")
    print ".SH NAME\nkeel \\- " $0
    next
}

/^Usage: / {
    flush()
    sub(/^Usage: /, "")
    if (++usages == 1) {
        print ".SH SYNOPSIS\n.B " escaped($0) "\n.SH DESCRIPTION"
        next
    }
    if (usages == 2) print ".SH COMMANDS"
    print ".SS " escaped($0)
    command = $1 " " $2 ($3 ~ /^[a-z]/ ? " " $3 : "")
    next
}

/^$/ {
    flush()
    next
}

!lines && /^[^ ].*:$/ {
    title = escaped($0) "\n"
    next
}

# A flag, any name of its value, and its meaning.
/^  -/ {
    match($0, /^  -[^ ]+( [A-Z][^ ]*)?/)
    meaning = substr($0, RLENGTH + 1)
    split(substr($0, 1, RLENGTH), words, " ")
    sub(/^ +/, "", meaning)
    value = words[2] == "" ? "" : " \\fI" escaped(words[2]) "\\fR"
    body = body ".TP\n\\fB" escaped(words[1]) "\\fR" value "\n" escaped(meaning) "\n"
    is_group = 1
    lines++
    next
}

{
    if (/^  / && !in_table) {
        body = body ".nf\n"
        in_table = 1
    }
    body = body escaped($0) "\n"
    lines++
}

END {
    flush()
    print ".SH EXIT STATUS"
    print ".TP\n0\nSuccess."
    print ".TP\n1\nA request or a check failed, or the output could not be written."
    print ".TP\n2\nBad usage, or a model or file that the command cannot start on."
}
