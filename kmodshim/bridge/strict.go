package bridge

// ReportLeftovers is strict mode's last word on a C program's device. A Go program may leave its objects
// to Device.Close. The device's first inheritedPDs protection domains are those of a fork's parent.
var ReportLeftovers func(device any, when string, inheritedPDs uint32)
