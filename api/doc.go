// Package api holds the record of what a release promises, and the tests that fail
// when any of it is removed or changed. CONTRIBUTING.md says how to add to it.
package api
