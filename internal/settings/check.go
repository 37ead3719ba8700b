package settings

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"

	"github.com/tcpverbs/tcpverbs/internal/report"
)

// SeedOrAny returns the seed that is set, or else a new one that is short enough to type.
func (s *Settings) SeedOrAny() uint64 {
	if s.Seed != 0 {
		return s.Seed
	}
	return 1 + rand.Uint64N(999_999)
}

func parseSeed(s string) (uint64, error) {
	seed, err := strconv.ParseUint(s, 10, 64)
	if err != nil || seed == 0 {
		return 0, errors.New("want a whole number from 1")
	}
	return seed, nil
}

func formatSeed(seed uint64) string {
	if seed == 0 {
		return ""
	}
	return strconv.FormatUint(seed, 10)
}

func parseRules(s string) (rules []report.Rule, _ error) {
	for _, word := range splitList(s, "[]") {
		i := slices.IndexFunc(report.Rules, func(r report.Rule) bool { return letters(string(r)) == letters(word) })
		if i < 0 {
			return nil, fmt.Errorf("item %d is no rule; they are %s", len(rules)+1, formatRules(report.Rules))
		}
		rules = append(rules, report.Rules[i])
	}
	return rules, nil
}

func formatRules(rules []report.Rule) string {
	var names []string
	for _, r := range rules {
		names = append(names, string(r))
	}
	return strings.Join(names, ",")
}
