package probe

import (
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

var namedFigure = regexp.MustCompile(`(?m)^(\w+)=(-?[0-9.]+)$`)

// parseNamed reads the name=value lines of our own programs.
func parseNamed(out string) (Figures, error) {
	figures := Figures{}
	for _, m := range namedFigure.FindAllStringSubmatch(out, -1) {
		value, err := strconv.ParseFloat(m[2], 64)
		if err != nil {
			return nil, err
		}
		figures[m[1]] = value
	}
	if len(figures) == 0 {
		return nil, noFigures(out)
	}
	return figures, nil
}

// lastRow finds the last line that has the given number of fields, all numbers from the first'th.
func lastRow(out string, fields, first int) ([]float64, error) {
	for _, line := range slices.Backward(strings.Split(out, "\n")) {
		words := strings.Fields(strings.ReplaceAll(line, ",", " "))
		if len(words) != fields {
			continue
		}
		var row []float64
		for _, word := range words[first:] {
			if value, err := strconv.ParseFloat(word, 64); err == nil {
				row = append(row, value)
			}
		}
		if len(row) == fields-first {
			return row, nil
		}
	}
	return nil, noFigures(out)
}

// The columns are bytes, iterations, min, max, typical, mean, deviation, p99 and p99.9. An iteration
// lasts for legs times the latency.
func parsePerftestLatency(out string, legs float64) (Figures, error) {
	row, err := lastRow(strings.ReplaceAll(out, "-nan", "nan"), 9, 0) // one long stall overflows the deviation
	if err != nil {
		return nil, err
	}
	return Figures{P50: row[4], Mean: row[5], P99: row[7], Rate: 1e6 / (row[5] * legs)}, nil
}

// The columns are bytes, iterations, peak MiB/s, mean MiB/s and millions of messages a second.
func parsePerftestStream(out string) (Figures, error) {
	row, err := lastRow(out, 5, 0)
	if err != nil {
		return nil, err
	}
	bandwidth := row[3] * (1 << 20)
	return Figures{Bandwidth: bandwidth, Rate: bandwidth / row[0]}, nil
}

// The columns are iterations and p50, then recent and overall latency, MiB/s and messages a second.
// A ping-pong counts two messages for each iteration.
func parseUCX(out string, size int, pingPong bool) (Figures, error) {
	row, err := lastRow(out, 8, 0)
	if err != nil {
		return nil, err
	}
	figures := Figures{P50: row[1], Mean: row[3], Rate: 1e6 / row[3], Bandwidth: 1e6 / row[3] * float64(size)}
	if pingPong {
		figures[Rate] /= 2
	}
	return figures, nil
}

// The last three of eight columns are MB/s, mean microseconds one way, and millions of transfers a
// second.
func parseLibfabric(out string, size int) (Figures, error) {
	row, err := lastRow(out, 8, 5)
	if err != nil {
		return nil, err
	}
	return Figures{Mean: row[1], Rate: 1e6 / (2 * row[1]), Bandwidth: 1e6 / row[1] * float64(size)}, nil
}

func parseGoAPI(out string) (Figures, error) {
	var report struct {
		Results []struct {
			Iterations float64 `json:"iterations"`
			Seconds    float64 `json:"seconds"`
			Bandwidth  float64 `json:"bytes_per_second"`
			Latency    struct {
				P50 float64 `json:"p50"`
			} `json:"latency_us"`
		} `json:"results"`
	}
	if err := json.Unmarshal([]byte(out), &report); err != nil || len(report.Results) != 1 {
		return nil, noFigures(out)
	}
	r := report.Results[0]
	return Figures{P50: r.Latency.P50, Rate: r.Iterations / r.Seconds, Bandwidth: r.Bandwidth}, nil
}

func noFigures(out string) error { return fmt.Errorf("no figures in the output:\n%s", out) }
