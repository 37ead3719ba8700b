package perf

import (
	"math"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/tcpverbs/tcpverbs/verbs"
)

// maxSamples bounds the latencies that are kept. Beyond it they are a random sample.
const maxSamples = 1 << 22

// Result is one measurement. Its JSON names are kept for good.
type Result struct {
	Transport         string     `json:"transport"` // "verbs" or "tcp"
	Link              verbs.Link `json:"link"`      // "tcp" or "shm"
	Size              int        `json:"size"`
	Iterations        int        `json:"iterations"` // on all QPs, in both directions
	Seconds           float64    `json:"seconds"`
	BytesPerSecond    float64    `json:"bytes_per_second"`
	MessagesPerSecond float64    `json:"messages_per_second"`
	Latency           *Latency   `json:"latency_us,omitempty"`
	// The CPU time is that of both processes together.
	CPUMicrosPerMessage float64 `json:"cpu_us_per_message"`
	CPUSecondsPerGB     float64 `json:"cpu_seconds_per_gb"`
}

// Latency is a distribution in microseconds: one way for sends and writes, and
// there and back for reads and atomics.
type Latency struct {
	Min   float64 `json:"min"`
	Max   float64 `json:"max"`
	Mean  float64 `json:"mean"`
	Stdev float64 `json:"stdev"`
	P50   float64 `json:"p50"`
	P99   float64 `json:"p99"`
	P999  float64 `json:"p99_9"`

	sorted []float64
}

// Quantile returns the latency that a share q of the iterations did not exceed.
func (l *Latency) Quantile(q float64) float64 {
	return l.sorted[max(0, int(math.Ceil(q*float64(len(l.sorted))))-1)]
}

type tally struct {
	iterations   int
	elapsed, cpu time.Duration

	count        int
	least, most  float64
	sum, squares float64
	samples      []float64
}

func (t *tally) sample(d time.Duration) {
	micros := float64(d) / float64(time.Microsecond)
	t.count++
	if t.count == 1 {
		t.least = micros
	}
	t.least, t.most, t.sum, t.squares = min(t.least, micros), max(t.most, micros), t.sum+micros, t.squares+micros*micros
	if len(t.samples) < maxSamples {
		t.samples = append(t.samples, micros)
	} else if i := rand.N(t.count); i < maxSamples {
		t.samples[i] = micros
	}
}

func (t *tally) result(spec *Spec, link verbs.Link) Result {
	r := Result{Transport: "verbs", Link: link, Size: spec.Size, Iterations: t.iterations * spec.QPs, Seconds: t.elapsed.Seconds()}
	if spec.Baseline {
		r.Transport = "tcp"
	}
	if spec.Both {
		r.Iterations *= 2
	}
	messages := float64(r.Iterations)
	if spec.pingPong() {
		messages *= 2
	}
	bytes := messages * float64(spec.Size)
	r.MessagesPerSecond, r.BytesPerSecond = messages/r.Seconds, bytes/r.Seconds
	r.CPUMicrosPerMessage, r.CPUSecondsPerGB = t.cpu.Seconds()*1e6/messages, t.cpu.Seconds()*1e9/bytes
	if t.count > 0 {
		slices.Sort(t.samples)
		mean := t.sum / float64(t.count)
		l := &Latency{Min: t.least, Max: t.most, Mean: mean, Stdev: math.Sqrt(max(0, t.squares/float64(t.count)-mean*mean)), sorted: t.samples}
		l.P50, l.P99, l.P999 = l.Quantile(0.5), l.Quantile(0.99), l.Quantile(0.999)
		r.Latency = l
	}
	return r
}

// timed calls step n times, and gives sample, if not nil, each time divided by legs.
func timed(n int, legs time.Duration, sample func(time.Duration), step func() error) error {
	start := time.Now()
	var last time.Duration
	for range n {
		if err := step(); err != nil {
			return err
		}
		if sample != nil {
			now := time.Since(start)
			sample((now - last) / legs)
			last = now
		}
	}
	return nil
}
