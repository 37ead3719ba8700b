// Package perfplot draws measurements as SVG, for tcpverbs-perf. The benchmark draws with it too.
//
// It is no promised API, and may change in any release.
package perfplot

import (
	"bytes"
	"errors"
	"image/color"
	"math"
	"strconv"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/font"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
	"gonum.org/v1/plot/vg/vgsvg"
)

// A Chart holds what a plot says about itself.
type Chart struct {
	Title, YLabel string
	LogY          bool
}

// A Line is one contender's points, in order of x.
type Line struct {
	Label  string
	points plotter.XYs
}

// Add appends a point.
func (l *Line) Add(x, y float64) { l.points = append(l.points, plotter.XY{X: x, Y: y}) }

// The colours stay apart under the common kinds of colour blindness, and the shapes do in print.
var styles = []draw.GlyphStyle{
	{Color: color.RGBA{0x00, 0x72, 0xb2, 0xff}, Shape: draw.CircleGlyph{}, Radius: 3},
	{Color: color.RGBA{0x55, 0x55, 0x55, 0xff}, Shape: draw.BoxGlyph{}, Radius: 2.5},
	{Color: color.RGBA{0xd5, 0x5e, 0x00, 0xff}, Shape: draw.PyramidGlyph{}, Radius: 3},
	{Color: color.RGBA{0x00, 0x9e, 0x73, 0xff}, Shape: draw.RingGlyph{}, Radius: 3},
}

// BySize draws lines whose x is a message size in bytes.
func (c Chart) BySize(lines []Line) ([]byte, error) {
	return c.render("message size", plot.TickerFunc(sizeTicks), lines, true)
}

// ByPercentile draws latency distributions with their tails spread out. Each x comes from Tail.
func (c Chart) ByPercentile(lines []Line) ([]byte, error) {
	return c.render("percentile", plot.ConstantTicks{
		{Value: Tail(0), Label: "0"}, {Value: Tail(0.5), Label: "50"}, {Value: Tail(0.9), Label: "90"},
		{Value: Tail(0.99), Label: "99"}, {Value: Tail(0.999), Label: "99.9"}, {Value: Tail(0.9999), Label: "99.99"},
	}, lines, false)
}

// Tail gives the x of a quantile, which is below 1.
func Tail(quantile float64) float64 { return 1 / (1 - quantile) }

func (c Chart) render(xLabel string, xTicks plot.Ticker, lines []Line, marked bool) ([]byte, error) {
	p := plot.New()
	p.Title.Text, p.X.Label.Text, p.Y.Label.Text = c.Title, xLabel, c.YLabel
	p.Title.Padding = 8
	p.X.Scale, p.X.Tick.Marker = plot.LogScale{}, xTicks
	p.Legend.Top, p.Legend.Left, p.Legend.XOffs, p.Legend.Padding = true, true, 8, 2
	for _, f := range []*font.Font{
		&p.Title.TextStyle.Font, &p.Legend.TextStyle.Font,
		&p.X.Label.TextStyle.Font, &p.Y.Label.TextStyle.Font, &p.X.Tick.Label.Font, &p.Y.Tick.Label.Font,
	} {
		f.Variant = "Sans"
	}
	grid := plotter.NewGrid()
	grid.Vertical.Color, grid.Horizontal.Color = color.Gray{0xe4}, color.Gray{0xe4}
	p.Add(grid)
	for i, l := range lines {
		line, marks, err := plotter.NewLinePoints(l.points)
		if err != nil {
			return nil, err
		}
		marks.GlyphStyle = styles[i%len(styles)]
		line.Color, line.Width = marks.Color, 1.5
		p.Add(line)
		if marked {
			p.Add(marks)
			p.Legend.Add(l.Label, line, marks)
		} else {
			p.Legend.Add(l.Label, line)
		}
	}
	if err := c.frame(p); err != nil {
		return nil, err
	}
	canvas := vgsvg.New(7*vg.Inch, 4*vg.Inch)
	whole := draw.New(canvas)
	whole.SetColor(color.White)
	whole.Fill(whole.Path())
	p.Draw(draw.Crop(whole, 8, -14, 6, -8))
	var svg bytes.Buffer
	_, err := canvas.WriteTo(&svg)
	return svg.Bytes(), err
}

// frame sets the axes' ranges, with room above the data for the legend.
func (c Chart) frame(p *plot.Plot) error {
	if p.X.Min > p.X.Max || p.X.Min <= 0 || (c.LogY && p.Y.Min <= 0) {
		return errors.New("nothing to plot: no points, or a zero on a logarithmic axis")
	}
	p.X.Min, p.X.Max = p.X.Min/1.1, p.X.Max*1.1
	if c.LogY {
		p.Y.Scale, p.Y.Tick.Marker = plot.LogScale{}, plot.TickerFunc(roundTicks)
		p.Y.Min, p.Y.Max = p.Y.Min/1.6, p.Y.Max*1.6
	} else {
		p.Y.Min, p.Y.Max = 0, p.Y.Max*1.25
	}
	return nil
}

// sizeTicks labels powers of four, or of two where that would leave few.
func sizeTicks(low, high float64) []plot.Tick {
	var ticks []plot.Tick
	for power := 0; math.Ldexp(1, power) <= high; power++ {
		tick := plot.Tick{Value: math.Ldexp(1, power)}
		if power%2 == 0 || high/low < 64 {
			tick.Label = strconv.Itoa(1<<(power%10)) + []string{" B", " KiB", " MiB", " GiB"}[power/10]
		}
		ticks = append(ticks, tick)
	}
	return ticks
}

// roundTicks labels a logarithmic axis at 1, 2 and 5 times each power of ten.
func roundTicks(low, high float64) []plot.Tick {
	var ticks []plot.Tick
	for power := int(math.Floor(math.Log10(low))); math.Pow10(power) <= high; power++ {
		for _, digit := range []float64{1, 2, 5} {
			value := digit * math.Pow10(power)
			ticks = append(ticks, plot.Tick{Value: value, Label: strconv.FormatFloat(value, 'f', max(0, -power), 64)})
		}
	}
	return ticks
}
