// A program of another module, which packaging/check.sh builds.
package main

import (
	"context"
	"fmt"

	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

func must[T any](v T, err error) T {
	check(err)
	return v
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func main() {
	dev := must(provider.Open())
	defer dev.Close()
	pd := must(dev.AllocPD())
	inbox, qp := must(pd.RegMR(make([]byte, 5), verbs.AccessLocalWrite)), must(pd.CreateQP(provider.QPInitAttr{}))
	check(qp.Connect(qp.Endpoint()))
	check(qp.PostRecv(verbs.RecvWR{SGList: []verbs.SGE{inbox.SGE(0, 5)}}))
	check(qp.PostSend(verbs.SendWR{Opcode: verbs.OpSend, Inline: []byte("hello")}))
	must(qp.RecvCQ().Next(context.Background()))
	fmt.Printf("received %q\n", inbox.Bytes())
}
