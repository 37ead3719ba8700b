/* For programs that run the one case that their argument names. */
#include <string.h>

struct test_case {
	const char *name;
	void (*run)(void);
};

#define CASE(name) { #name, name }

/* Returns the exit status. The list ends with an empty case. */
static inline int run_case(const struct test_case *cases, int argc, char **argv)
{
	for (; argc == 2 && cases->name; cases++)
		if (!strcmp(argv[1], cases->name))
			return cases->run(), 0;
	return 2;
}
