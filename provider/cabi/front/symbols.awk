# Reads symbols.txt. Prints the version script with -v make=map, and the absent functions with
# -v make=c.
#
# Vendor libraries bind private names at a version that changes with each rdma-core release. The
# loader accepts an unversioned name for any version that the library declares, so we declare them
# all. Each vendor library also calls verbs_register_driver_NN as it loads.
#
# libc's versions are for unmap.c. One must come first: a reference with no version, as in a program
# that was linked with tcmalloc, binds to a hidden name only at a library's first version.

BEGIN {
	first_private = 25
	last_private = 99
	body["errno"] = "int %s(void) { return errno = EOPNOTSUPP; }"
	body["minus"] = "int %s(void) { errno = EOPNOTSUPP; return -1; }"
	body["null"] = "void *%s(void) { errno = EOPNOTSUPP; return 0; }"
	body["nothing"] = "int %s(void) { return 0; }"
	if (make == "c")
		print "#include <errno.h>\n#pragma GCC visibility push(default)"
	else
		print "GLIBC_2.2.5 {};\nGLIBC_2.17 {};"
}

/^#/ || !NF { next }

$2 != "private" {
	minor = substr($2, length("IBVERBS_1.") + 1) + 0
	names[minor] = names[minor] "\t" $1 ";\n"
	if (minor > newest)
		newest = minor
}

make == "c" && $3 { printf body[$3] "\n", $1 }

END {
	for (minor = 0; make == "map" && minor <= newest; minor++)
		if (minor in names)
			printf "IBVERBS_1.%d {\n%s};\n", minor, names[minor]
	for (n = first_private; n <= last_private; n++)
		printf (make == "c" ? body["nothing"] : "%s {};") "\n", (make == "c" ? "verbs_register_driver_" : "IBVERBS_PRIVATE_") n
}
