package probe

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestEachProgramsUnitsAreConverted(t *testing.T) {
	for name, c := range map[string]struct {
		parse func(string) (Figures, error)
		out   string
		want  Figures
	}{
		"perftest latency": {
			Perftest{Test: "ib_send_lat"}.parse,
			" #bytes #iterations t_min[usec]\n 64      1000          4.10        90.00      4.80  \t 5.00 \t1.00\t\t9.00 \t\t30.00\n-----\n",
			Figures{P50: 4.8, Mean: 5, P99: 9, Rate: 100_000},
		},
		"perftest round trip": {
			Perftest{Test: "ib_read_lat"}.parse,
			" 64 1000 8.10 90.00 9.80 10.00 -nan 19.00 30.00\n",
			Figures{P50: 9.8, Mean: 10, P99: 19, Rate: 100_000},
		},
		"perftest stream": {
			Perftest{Test: "ib_write_bw"}.parse,
			" 65536      5000             0.00               4096.00\t\t   0.065536\n",
			Figures{Bandwidth: 1 << 32, Rate: 65536},
		},
		"UCX": {
			func(out string) (Figures, error) { return parseUCX(out, 64, true) },
			"iterations,50.0_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr\n5000,4.758,6.000,5.000,10.17,12.21,166667,200000\n",
			Figures{P50: 4.758, Mean: 5, Rate: 100_000, Bandwidth: 12.8e6},
		},
		"libfabric": {
			func(out string) (Figures, error) { return parseLibfabric(out, 64) },
			"bytes   #sent   #ack     total       time     MB/sec    usec/xfer   Mxfers/sec\n64      5k      =5k      625k        0.08s      8.00       8.00       0.12\n",
			Figures{Mean: 8, Rate: 62_500, Bandwidth: 8e6},
		},
		"our own": {parseNamed, "tcpverbs: summary: pid=7 qps=1\nlone_p50=4.5\n", Figures{"lone_p50": 4.5}},
	} {
		t.Run(name, func(t *testing.T) {
			got, err := c.parse(c.out)
			require.NoError(t, err)
			assert.InDeltaMapValues(t, c.want, got, 1e-6)

			_, err = c.parse("Couldn't connect to 127.0.0.1:18515\n")
			assert.ErrorContains(t, err, "Couldn't connect")
		})
	}
}
