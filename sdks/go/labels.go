package semel

import (
	"regexp"
	"strings"
	"unicode"
	"unicode/utf8"
)

const (
	mostLabels           = 8
	labelValueCharacters = 256
)

var labelName = regexp.MustCompile(`^[A-Za-z0-9_.-]{1,64}$`)

// checkLabels quotes no label in its error, since errors end up in logs.
func checkLabels(labels map[string]string) error {
	if len(labels) > mostLabels {
		return invalid("there may be %d Labels at most, not %d", mostLabels, len(labels))
	}
	for name, value := range labels {
		switch length := utf8.RuneCountInString(value); {
		case !labelName.MatchString(name):
			return invalid(`a label's name must be 1 to 64 of A-Z, a-z, 0-9, "_", "-" and "."`)
		case strings.HasPrefix(name, "semel."):
			return invalid(`a label's name must not start with "semel.", which Semel keeps for its own`)
		case length > labelValueCharacters:
			return invalid("a label's value must be at most %d characters, not %d", labelValueCharacters, length)
		case !utf8.ValidString(value) || strings.ContainsFunc(value, unicode.IsControl):
			return invalid("a label's value must be UTF-8 with no control characters, such as NUL or a line break")
		}
	}
	return nil
}
