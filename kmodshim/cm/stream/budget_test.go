package stream

import (
	"context"
	"io"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/tcpverbs/tcpverbs/kmodshim/cm"
)

func TestBudget(t *testing.T) {
	const timeout, never = 10 * time.Second, time.Hour
	silence := context.DeadlineExceeded
	for name, c := range map[string]struct {
		round []error // each takes a second
		want  time.Duration
	}{
		"a silent host":                {[]error{silence}, timeout},
		"no route":                     {[]error{syscall.EHOSTUNREACH}, timeout},
		"a port that hangs up":         {[]error{io.EOF, syscall.ECONNREFUSED}, timeout},
		"a full backlog":               {[]error{silence, syscall.ECONNREFUSED}, time.Minute},
		"no descriptors here":          {[]error{os.NewSyscallError("socket", syscall.EMFILE)}, time.Minute},
		"a busy listener":              {[]error{cm.ErrBusy}, never},
		"a stopped one, past a filter": {[]error{silence, errSlow}, never},
	} {
		b, spent := budget{timeout: timeout}, time.Duration(0)
		for i, over := 0, false; !over && spent < never; i++ {
			err := c.round[i%len(c.round)]
			over = b.spend(err, time.Second, timeout)
			if !refusal(err) {
				spent += time.Second
			}
		}
		assert.Equal(t, c.want, spent, name)
	}
	b := budget{timeout: timeout}
	assert.False(t, b.spend(silence, never, timeout), "this process was stopped during one attempt")
	assert.False(t, b.spend(silence, never, 2*timeout), "the path is congested")
	assert.True(t, b.spend(silence, 0, timeout), "and now it is not")
}
