package progress

// This file has links whose protocols share their state, so that work on one may make work for another.

// Tie adds other, which is not yet attached, to the links of which l is the first.
func (l *Conn) Tie(other *Conn) {
	if l.tied == nil {
		l.tied = &[]*Conn{l}
	}
	*l.tied, other.tied = append(*l.tied, other), l.tied
}

// releaseTied offers the links that are tied to l their stashed input, until none takes any.
func (r *receiver) releaseTied(l *Conn) {
	for again := true; again; {
		again = false
		for _, other := range *l.tied {
			again = other.stash != nil && r.offer(other) || again
		}
	}
	r.g.Note(l)
}

// noteTied follows l's Fill. If that gave l nothing, only the first link may have gained, and the others must not be asked in a circle.
func (s *sender) noteTied(l *Conn, filled bool) {
	for i, other := range *l.tied {
		if other != l && other.out == nil && (filled || i == 0) {
			s.note(other)
		}
	}
}

// drain reads l and the links that are tied to it once each, and reports whether any bytes came.
func (r *receiver) drain(l *Conn) (worked bool) {
	links := []*Conn{l}
	if l.tied != nil {
		links = *l.tied
	}
	for i := range links {
		worked = r.readLinks(links[i:i+1]) > 0 || worked
	}
	return worked
}
