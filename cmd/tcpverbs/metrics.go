package main

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/tcpverbs/tcpverbs/cmd/tcpverbs/internal/render"
	"github.com/tcpverbs/tcpverbs/internal/diag"
	"github.com/tcpverbs/tcpverbs/internal/stat/collect"
)

// serveMetrics serves what read returns to Prometheus, until it is killed.
func serveMetrics(log io.Writer, addr string, read func() (collect.Report, error)) error {
	if !strings.Contains(addr, ":") {
		addr = "127.0.0.1:" + addr
	}
	if _, err := read(); err != nil {
		return err
	}
	listener, err := net.Listen("tcp", addr)
	if err != nil {
		return fmt.Errorf("--listen: %w", err)
	}
	fmt.Fprintf(log, "Serving http://%s/metrics\n", listener.Addr())

	// Scrapes that come close together share one reading, so that a flood of
	// them cannot slow the programs that are read.
	var last struct {
		sync.Mutex
		at   time.Time
		text string
		err  error
	}
	metrics := func() (string, error) {
		last.Lock()
		defer last.Unlock()
		if time.Since(last.at) >= minInterval {
			r, err := read()
			last.at, last.text, last.err = time.Now(), render.Prometheus(r), err
		}
		return last.text, last.err
	}

	mux := http.NewServeMux()
	mux.Handle("GET /{$}", http.RedirectHandler("/metrics", http.StatusFound))
	mux.HandleFunc("GET /metrics", func(w http.ResponseWriter, _ *http.Request) {
		text, err := metrics()
		if err != nil {
			http.Error(w, diag.Escape(err.Error()), http.StatusServiceUnavailable)
			return
		}
		w.Header().Set("Content-Type", render.PrometheusType)
		_, _ = io.WriteString(w, text) // the scraper has gone
	})
	server := &http.Server{Handler: mux, ReadTimeout: 10 * time.Second, WriteTimeout: time.Minute, IdleTimeout: 5 * time.Minute}
	return server.Serve(listener)
}
