package cm

import (
	"context"
	"io"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestVigil(t *testing.T) {
	const patience, never = 10 * time.Second, time.Hour
	silence := context.DeadlineExceeded
	for name, c := range map[string]struct {
		round []error // each takes a second
		want  time.Duration
	}{
		"a silent host":                {[]error{silence}, patience},
		"no route":                     {[]error{syscall.EHOSTUNREACH}, patience},
		"a port that hangs up":         {[]error{io.EOF, syscall.ECONNREFUSED}, patience},
		"a full backlog":               {[]error{silence, syscall.ECONNREFUSED}, time.Minute},
		"no descriptors here":          {[]error{os.NewSyscallError("socket", syscall.EMFILE)}, time.Minute},
		"a busy listener":              {[]error{errBusy}, never},
		"a stopped one, past a filter": {[]error{silence, errSlow}, never},
	} {
		v, spent := vigil{patience: patience}, time.Duration(0)
		for i, over := 0, false; !over && spent < never; i++ {
			err := c.round[i%len(c.round)]
			if over = v.over(err, time.Second); !refusal(err) {
				spent += time.Second
			}
		}
		assert.Equal(t, c.want, spent, name)
	}
	v := vigil{patience: patience}
	assert.False(t, v.over(silence, never), "this process was stopped during one attempt")
}
