package mem

import (
	"math"
	"syscall"

	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/verbs"
)

const (
	knownAccess = verbs.AccessRemote | verbs.AccessMWBind | verbs.AccessZeroBased | verbs.AccessOnDemand | verbs.AccessHugeTLB | flushRights |
		verbs.AccessRelaxedOrdering
	// optionalAccess is IBV_ACCESS_OPTIONAL_RANGE: hints that a device may ignore.
	optionalAccess verbs.Access = 1<<30 - 1<<20

	flushRights  = verbs.AccessFlushGlobal | verbs.AccessFlushPersistent
	remoteChange = verbs.AccessRemoteWrite | verbs.AccessRemoteAtomic
	remoteRights = remoteChange | verbs.AccessRemoteRead | flushRights
)

// Range is memory to register.
type Range struct {
	Addr    uintptr
	Length  uint64
	IOVA    uint64  // the address by which requests name its first byte
	Bytes   []byte  // the same memory, if it is Go's: this keeps it alive
	Backing Backing // or nil, for the program's own memory
}

// Region is a registered range.
type Region struct {
	table   *Table
	key     uint32
	grant   *grant // nil once closed
	windows int    // bound to it
}

// Register checks a range and gives it a key.
func (d *Domain) Register(r Range, access verbs.Access) (*Region, error) {
	region := &Region{table: d.table}
	g, err := region.newGrant(d, r, access)
	if err != nil {
		return nil, err
	}
	return d.insert(g)
}

// RegisterNull returns a region at any address, which reads as zeros and discards what is written.
// Peers may use it too: perftest gives them mlx5's null lkey as an rkey.
func (d *Domain) RegisterNull() (*Region, error) {
	const access = verbs.AccessLocalWrite | verbs.AccessRemoteWrite | verbs.AccessRemoteRead
	return d.insert(&grant{domain: d, access: access, Range: Range{Length: math.MaxUint64}, null: true, region: &Region{table: d.table}})
}

func (d *Domain) insert(g *grant) (*Region, error) {
	region := g.region
	d.table.mu.Lock()
	defer d.table.mu.Unlock()
	if err := repin(nil, g); err != nil {
		return nil, err
	}
	if err := d.table.insert(g); err != nil {
		_ = repin(g, nil) // it only frees
		return nil, err
	}
	region.key, region.grant = g.key, g
	watched.add(g.pages)
	return region, nil
}

func (r *Region) newGrant(d *Domain, span Range, access verbs.Access) (*grant, error) {
	access &^= optionalAccess &^ knownAccess
	onDemand := access&verbs.AccessOnDemand != 0
	if access&verbs.AccessZeroBased != 0 {
		span.IOVA = 0
	}
	switch {
	case access&^knownAccess != 0:
		return nil, fault.Limit(syscall.EINVAL, "unknown access flags %#x", uint32(access&^knownAccess))
	case access&remoteChange != 0 && access&verbs.AccessLocalWrite == 0:
		return nil, fault.Invalid("remote write and atomic access need IBV_ACCESS_LOCAL_WRITE too")
	case onDemand && span.Backing != nil:
		return nil, fault.Invalid("only the program's own memory can be on demand")
	case span.Length > math.MaxUint64-uint64(span.Addr), span.Length > 0 && span.Length-1 > math.MaxUint64-span.IOVA:
		return nil, fault.Invalid("%d bytes at %#x pass the end of the address space", span.Length, max(uint64(span.Addr), span.IOVA))
	}
	g := &grant{domain: d, access: access, Range: span, region: r}
	if _, ok := span.Backing.(Offloaded); ok {
		anyOffloaded.Store(true)
	}
	if onDemand || span.Length == 0 || span.Backing != nil {
		return g, nil
	}
	// The kernel pins for writing if a window might later allow that.
	mappings, err := checkMapped(span.Addr, span.Length, access&(verbs.AccessLocalWrite|verbs.AccessMWBind) != 0)
	if err != nil {
		return nil, err
	}
	g.pages = &pages{grant: g, mappings: mappings, extent: pagesOf(span.Addr, span.Length)}
	return g, nil
}

// Key returns the region's key, which is both its lkey and its rkey.
func (r *Region) Key() uint32 { return r.key }

// Describe returns what the region was registered with. It is zero once closed.
func (r *Region) Describe() (Range, verbs.Access) {
	if g := r.table.lookup(r.key); g != nil && g.region == r {
		return g.Range, g.access
	}
	return Range{}, 0
}

// Change registers the region anew under the same key. On an error it is as it was.
func (r *Region) Change(d *Domain, span Range, access verbs.Access) error {
	g, err := r.newGrant(d, span, access)
	if err != nil {
		return err
	}
	r.table.mu.Lock()
	defer r.table.mu.Unlock()
	if err := r.checkFree(); err != nil {
		return err
	}
	if err := repin(r.grant, g); err != nil {
		return err
	}
	watched.remove(r.grant.pages)
	g.key, r.grant = r.key, g
	watched.add(g.pages)
	r.table.slot(r.key).Store(g)
	changes.Add(1)
	return nil
}

// Close removes the key.
func (r *Region) Close() error {
	r.table.mu.Lock()
	defer r.table.mu.Unlock()
	if err := r.checkFree(); err != nil {
		return err
	}
	r.table.remove(r.key)
	_ = repin(r.grant, nil) // it only frees
	watched.remove(r.grant.pages)
	r.grant = nil
	return nil
}

func (r *Region) checkFree() error {
	switch {
	case r.grant == nil:
		return fault.ErrClosed
	case r.windows > 0:
		return fault.New(syscall.EBUSY, "%d memory windows are bound to the region", r.windows)
	}
	return nil
}

// Prefetch checks that an element lies in an on-demand region, and faults its pages in.
func (d *Domain) Prefetch(sge verbs.SGE, write bool) error {
	var want verbs.Access
	if write {
		want = verbs.AccessLocalWrite
	}
	user := User{Domain: d}
	span, ok := user.Resolve(sge, want)
	switch {
	case !ok:
		return fault.New(syscall.EFAULT, "%v", user.Explain(sge, want))
	case span.grant == nil:
		return nil
	case span.grant.access&verbs.AccessOnDemand == 0:
		return fault.Invalid("the region of key %#x is not on demand", sge.LKey)
	case !populate(span.addr(), uint64(sge.Length), write):
		return fault.New(syscall.EFAULT, "%d bytes at %#x are not all mapped", sge.Length, sge.Addr)
	}
	return nil
}
