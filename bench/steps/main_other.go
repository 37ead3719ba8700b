//go:build !amd64

package main

import "log"

func main() { log.Fatal("steps: instructions can be counted only on x86-64") }
