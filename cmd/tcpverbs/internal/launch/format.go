package launch

import (
	"fmt"
	"strings"
	"unicode"
	"unicode/utf8"
)

// CDI is the format that is more than variables. Package cdi writes it.
const CDI = "cdi"

// Formats lists the notations of "tcpverbs env".
var Formats = []string{"shell", "dockerfile", "systemd", CDI}

// Format writes variables as the lines that set them in a POSIX shell, a
// Dockerfile or the [Service] section of a systemd unit.
func Format(format string, vars []Variable) (string, error) {
	var line func(Variable) string
	switch format {
	case "shell", "sh", "bash", "zsh":
		line = func(v Variable) string { return "export " + v.Name + "=" + QuoteShell(v.Value) }
	case "dockerfile", "docker":
		escape := strings.NewReplacer(`\`, `\\`, `"`, `\"`, `$`, `\$`)
		line = func(v Variable) string { return "ENV " + v.Name + `="` + escape.Replace(v.Value) + `"` }
	case "systemd":
		// Environment= expands %-specifiers, and gives $ no meaning.
		escape := strings.NewReplacer(`\`, `\\`, `"`, `\"`, `%`, `%%`)
		line = func(v Variable) string { return `Environment="` + v.Name + "=" + escape.Replace(v.Value) + `"` }
	default:
		return "", fmt.Errorf("unknown format %q: want %s", format, strings.Join(Formats, ", "))
	}
	var out strings.Builder
	for _, v := range vars {
		// Two of the formats have no way to quote these, and the output of
		// the third may well go to a terminal.
		if !utf8.ValidString(v.Value) || strings.ContainsFunc(v.Value, unicode.IsControl) {
			return "", fmt.Errorf("%s=%q holds a control character or is not UTF-8", v.Name, v.Value)
		}
		out.WriteString(line(v) + "\n")
	}
	return out.String(), nil
}

// QuoteShell returns s as one word of a POSIX shell.
func QuoteShell(s string) string {
	const plain = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_-+.,:/@"
	if s != "" && strings.Trim(s, plain) == "" {
		return s
	}
	return "'" + strings.ReplaceAll(s, "'", `'\''`) + "'"
}
