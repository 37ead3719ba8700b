package like

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

var errNoCard = errors.New(`it describes no device; want the output of "ibv_devinfo -v"`)

// Parse returns the cards that text describes, in its order.
func Parse(text string) (cards []*Card, err error) {
	devices, err := split(scan(text))
	if err != nil {
		return nil, err
	}
	for _, d := range devices {
		c, err := d.card()
		if err != nil {
			return nil, err
		}
		if c.Name != "" || len(c.Values)+len(c.GIDs) > 0 {
			cards = append(cards, c)
		}
	}
	if cards == nil {
		return nil, errNoCard
	}
	if !slices.ContainsFunc(cards, func(c *Card) bool { return !c.Down }) {
		for _, c := range cards {
			c.Down, c.Notes = false, append(c.Notes, "no port in the file is active; here it is")
		}
	}
	return cards, nil
}

// A device is the fields from one hca_id to the next.
type device struct {
	name   string
	line   int
	fields []field
	notes  []string
}

// namePattern fits struct ibv_device, and is safe as a part of a path.
var namePattern = pattern(`^\w[\w.@+-]{0,62}$`)

// split gives each name's fullest description. Fields before the first name count only if there is none.
func split(fields []field) (devices []*device, err error) {
	all := []*device{{}}
	for i, f := range fields {
		switch last := all[len(all)-1]; {
		case f.key != nameKey:
			last.fields = append(last.fields, f)
		case f.value == "", f.ends && first(last.fields, "transport").key != "": // a pattern for grep, or it is cut off
		case !namePattern().MatchString(f.word()) && f.leads:
			return nil, f.refuse("a device's name, such as mlx5_0")
		case namePattern().MatchString(f.word()) && (f.leads || i+1 < len(fields) && fields[i+1].key != nameKey):
			all = append(all, &device{name: f.word(), line: f.line})
		}
	}
	if len(all) > 1 {
		all = all[1:]
	}
	places := map[string]int{}
	for _, d := range all {
		i, known := places[d.name]
		if !known {
			places[d.name], devices = len(devices), append(devices, d)
			continue
		}
		kept, dropped := devices[i], d
		if len(d.fields) > len(kept.fields) {
			kept, dropped = d, kept
		}
		if a, b := first(kept.fields, "node_guid").word(), first(dropped.fields, "node_guid").word(); a != b && b != "" {
			kept.notes = []string{fmt.Sprintf("the file has several cards of that name; this is the one at line %d", kept.line)}
		}
		devices[i] = kept
	}
	return devices, nil
}

// first returns the first field with a key, or an empty one.
func first(fields []field, key string) *field {
	if i := slices.IndexFunc(fields, func(f field) bool { return f.key == key }); i >= 0 {
		return &fields[i]
	}
	return new(field)
}

func (f *field) refuse(want string) error {
	return fmt.Errorf("line %d: %s is %.40q; want %s", f.line, f.key, strings.TrimSpace(f.value), want)
}

// onePort returns the device's own fields, and those of its first port that is active, or else of its first.
func (d *device) onePort() (fields []field, number string) {
	parts := [][]field{nil}
	for _, f := range d.fields {
		if _, err := strconv.ParseUint(f.word(), 10, 8); f.key == "port" && err == nil {
			parts = append(parts, nil)
		}
		parts[len(parts)-1] = append(parts[len(parts)-1], f)
	}
	if len(parts) == 1 {
		return d.fields, "1"
	}
	port := parts[1+max(0, slices.IndexFunc(parts[1:], func(p []field) bool { return first(p, "state").word() == "PORT_ACTIVE" }))]
	return slices.Concat(parts[0], port), port[0].word()
}

func (d *device) card() (*Card, error) {
	fields, port := d.onePort()
	c := &Card{Name: d.name, Values: map[Limit]uint64{}, Notes: d.notes}
	if port != "1" {
		c.Notes = append(c.Notes, "its port "+port+" is port 1 here")
	}
	transport := first(fields, "transport")
	if kind := transport.word(); kind != "" && !transport.ends && kind != "InfiniBand" {
		c.Notes = append(c.Notes, fmt.Sprintf("the transport is InfiniBand's, not %.20s", kind))
	}
	state := first(fields, "state")
	c.Down = slices.Contains([]string{"PORT_DOWN", "PORT_INIT", "PORT_ARMED"}, state.word())
	c.InfiniBand = first(fields, "link_layer").word() == "IB" || first(fields, "link_layer").word() == "InfiniBand"
	c.noAtomics = first(fields, "atomic_cap").word() == "ATOMIC_NONE"
	for i := range fields {
		var err error
		switch f := &fields[i]; {
		case f.key == "general_odp_caps":
			c.noPaging = i+1 < len(fields) && fields[i+1].key == "rc_odp_caps" && !strings.Contains(f.body, "ODP_SUPPORT")
		case f.key != "GID" && !slices.Contains(Limits, Limit(f.key)), i > 0 && fields[i-1].key == "max_ops": // tag matching has a max_sge of its own
		case transport.key != "" && f.isCut(&fields[max(i-1, 0)]): // a file that was typed may end anywhere
			c.Notes = append(c.Notes, fmt.Sprintf("line %d looks cut off, so its %s is not used", f.line, f.key))
		case f.key == "GID":
			err = c.addGID(f, &fields[max(i-1, 0)])
		default:
			err = c.addValue(f)
		}
		if err != nil && fields[i].leads {
			return nil, err
		} else if err != nil { // it may be prose
			c.Notes = append(c.Notes, "passed over "+err.Error())
		}
	}
	// Some drivers leave these at 0, and have the things all the same.
	for _, limit := range []Limit{MaxMRSize, MaxReadSGE, MaxAH, MaxMW, MaxMessage, GIDTable, Vectors} {
		if c.Values[limit] == 0 && (limit != MaxMW || !c.Lacks(Windows)) {
			delete(c.Values, limit)
		}
	}
	return c, nil
}

// isCut reports whether the text ends in the field, where ibv_devinfo's never does.
func (f *field) isCut(previous *field) bool {
	const longForm = 39 // of a GID, which is the only one to have no type
	if f.key != "GID" {
		return f.ends && !strings.Contains(f.value, " ")
	}
	return f.ends && !typePattern().MatchString(f.body) && (len(strings.TrimSpace(f.value)) != longForm || typePattern().MatchString(previous.body))
}

// numberPattern refuses a number that has been grouped or given a unit. A flag's name may follow the flags.
var numberPattern = pattern(`^(?:(0x[0-9a-f]{8})[A-Z_]{4}|(0[xX][[:xdigit:]]+|-?\d+)(?:Bytes)?(?:$|[ ,.;"'|(](?:$|\D)))`)

func (c *Card) addValue(f *field) error {
	limit := Limit(f.key)
	if _, given := c.Values[limit]; given {
		return nil
	}
	isMTU := limit == MaxMTU || limit == ActiveMTU
	if isMTU && strings.HasPrefix(f.value, "invalid") { // of a port that is down
		return nil
	}
	m := numberPattern().FindStringSubmatch(f.value)
	if m == nil {
		return f.refuse("a number, as ibv_devinfo prints it")
	}
	digits := cmp.Or(m[1], m[2])
	n, err := strconv.ParseUint(digits, 0, 64)
	if wrapped, failure := strconv.ParseInt(digits, 10, 32); failure == nil { // it prints an unsigned number as an int
		n, err = uint64(uint32(wrapped)), nil
	}
	if err != nil {
		return f.refuse("a number of at most 64 bits")
	} else if isMTU && (n < 256 || n > 4096 || n&(n-1) != 0) {
		return f.refuse("256, 512, 1024, 2048 or 4096")
	}
	c.Values[limit] = n
	return nil
}

// addGID takes the field before too. Older versions print no types, and Linux lists an address as v1 and then again as v2.
func (c *Card) addGID(f, previous *field) error {
	text := f.word()
	index, err := strconv.Atoi(f.index)
	switch {
	case !strings.Contains(text, ":"):
		return f.refuse("an address, such as ::ffff:192.0.2.1")
	case err != nil || index >= MaxGIDs, scopeIn(text) == Empty, index < len(c.GIDs) && c.GIDs[index].Scope != Empty:
		return nil
	}
	c.GIDs = append(c.GIDs, make([]GID, max(0, index+1-len(c.GIDs)))...)
	kind := typePattern().FindStringSubmatch(f.body)
	c.GIDs[index] = GID{Scope: scopeIn(text), V1: kind == nil && c.InfiniBand || kind != nil && kind[1] == "1"}
	if before, _ := strconv.Atoi(previous.index); kind == nil && previous.key == "GID" && before < index && previous.word() == text {
		c.GIDs[before].V1 = true
	}
	return nil
}

var typePattern = pattern(`^[^,]*,[\s>]*(?:IB/)?RoCE[\s>]*v([12])`)
