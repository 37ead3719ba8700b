package main

// tolerance is how much worse than another build's a figure may be.
const tolerance = 0.05

// againstBuild makes each row compare its own figure with that of the build in a folder. Of rows
// that share a figure, it keeps the first.
func againstBuild(chosen []table, folder string) []table {
	var compared []table
	seen := map[[2]string]bool{}
	for _, t := range chosen {
		var rows []row
		for _, r := range t.rows {
			id := [2]string{r.ours.probe.Name, r.ours.key}
			if seen[id] {
				continue
			}
			seen[id] = true
			r.against, r.other = "the base", figure{r.ours.probe.OnBuild(folder), r.ours.key}
			r.must, r.aim = 1+tolerance, 0
			if r.unit.moreIsBetter {
				r.must = 1 - tolerance
			}
			rows = append(rows, r)
		}
		if len(rows) > 0 {
			compared = append(compared, table{t.name, rows})
		}
	}
	return compared
}
