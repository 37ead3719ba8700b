# libibverbs.so.1, a thin C front, and the Go engine that it loads.

CFLAGS ?= -O2 -g

FRONT_OBJ := $(BUILD)/obj/front
FRONT := provider/cabi/front
FRONT_CFLAGS := -std=gnu11 -D_GNU_SOURCE -Wall -Wextra -Werror -fPIC -fvisibility=hidden -fno-semantic-interposition
FRONT_OBJECTS := $(patsubst $(FRONT)/%.c,$(FRONT_OBJ)/%.o,$(wildcard $(FRONT)/*.c)) $(FRONT_OBJ)/absent.o $(FRONT_OBJ)/unmarked.o

# Preemption by signal would need the program's SIGURG. The other two would keep a cgroup file open
# and change the number of Ps that the engine chose.
ENGINE_GODEBUG := asyncpreemptoff=1,containermaxprocs=0,updatemaxprocs=0

# The engine leans on the insides of this release's runtime, and any other Go fetches it for that one
# build. Before moving on, pass interop's tests with "make test ENGINE_GO=goX.Y.Z".
ENGINE_GO := go1.26.8
ENGINE_TOOLCHAIN = $(if $(filter $(basename $(ENGINE_GO)).%,$(shell $(GO) env GOVERSION)),,GOTOOLCHAIN=$(ENGINE_GO))

# Both libraries load on glibc 2.28, which has these functions in libdl and libpthread. Later ones moved them into libc
# under new versions, and still answer for the old. So the link is against stand-ins that say where 2.28 has them.
# TestLibrariesNeedNoNewerGlibc names any that is missing here.
OLD_GLIBC := $(BUILD)/obj/glibc/libdl.so.2 $(BUILD)/obj/glibc/libpthread.so.0
$(BUILD)/obj/glibc/libdl.so.2: NAMES := dladdr dlclose dlerror dlopen dlsym dlvsym
$(BUILD)/obj/glibc/libpthread.so.0: NAMES := sem_init sem_post sem_wait $(addprefix pthread_,attr_getstack attr_getstacksize \
	attr_setstacksize create detach getattr_np getspecific join key_create mutex_trylock once setspecific sigmask testcancel)

.PHONY: front
libs: front $(LIB)/libtcpverbs-engine.so
front: $(LIB)/libibverbs.so.1 $(LIB)/libibverbs.so

# go build knows what is stale, and leaves the file alone when nothing is. -w leaves out Go's DWARF,
# which Valgrind 3.19 cannot read. Symbols and Go's own tracebacks stay.
$(LIB)/libtcpverbs-engine.so: $(OLD_GLIBC) FORCE
	$(ENGINE_TOOLCHAIN) CGO_ENABLED=1 CC="$(CC)" $(GO) build -buildmode=c-shared -trimpath -pgo=$(PROFILE) -buildvcs=false -tags netgo,osusergo \
		-ldflags "-w -X runtime.godebugDefault=$(ENGINE_GODEBUG) -extldflags \"$(foreach file,$(OLD_GLIBC),'$(abspath $(file))')\"" \
		-o $@ ./provider/cabi
	@rm -f $(@:.so=.h)

# nodelete: fork handlers and thread destructors point into the library.
# export-dynamic-symbol: what we got from the program's malloc must go to its free, which may not be ours.
$(LIB)/libibverbs.so.1: $(FRONT_OBJECTS) $(FRONT_OBJ)/libibverbs.map $(OLD_GLIBC)
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) $(LDFLAGS) -shared -o $@.tmp $(FRONT_OBJECTS) $(OLD_GLIBC) -pthread \
		-Wl,-soname,libibverbs.so.1,--version-script=$(FRONT_OBJ)/libibverbs.map,--no-undefined-version \
		-Wl,--export-dynamic-symbol=free,--export-dynamic-symbol=realloc \
		-Wl,-Bsymbolic-functions,-z,nodelete,-z,now,-z,relro
	@mv $@.tmp $@

$(LIB)/libibverbs.so: | $(LIB)/libibverbs.so.1
	ln -sf libibverbs.so.1 $@

$(FRONT_OBJ)/%.o: $(FRONT)/%.c $(wildcard $(FRONT)/*.h provider/cabi/*.h) mk/cabi.mk
	@mkdir -p $(@D)
	$(CC) $(FRONT_CFLAGS) $(CFLAGS) -U_FORTIFY_SOURCE -c -o $@ $<

# These run as other libraries start, which may be before AddressSanitizer has.
$(FRONT_OBJ)/objects.o $(FRONT_OBJ)/rebind.o: override CFLAGS += -fno-sanitize=address

$(FRONT_OBJ)/absent.o: $(FRONT)/symbols.awk $(FRONT)/symbols.txt
	@mkdir -p $(@D)
	awk -v make=c -f $^ >$(@:.o=.c)
	$(CC) $(FRONT_CFLAGS) $(CFLAGS) -c -o $@ $(@:.o=.c)

# Neither Go nor our switching of stacks keeps a shadow stack or marks its branch targets. Some compilers claim
# both by default, and the linker drops a claim that any object lacks.
$(FRONT_OBJ)/unmarked.o:
	@mkdir -p $(@D)
	$(CC) -c -Wa,--noexecstack -x assembler -o $@ /dev/null

$(FRONT_OBJ)/libibverbs.map: $(FRONT)/symbols.awk $(FRONT)/symbols.txt
	@mkdir -p $(@D)
	awk -v make=map -f $^ >$@

$(OLD_GLIBC): mk/cabi.mk
	@mkdir -p $(@D)
	echo '$(if $(filter aarch64%,$(shell $(CC) -dumpmachine)),GLIBC_2.17,GLIBC_2.2.5) { *; };' >$@.map
	printf 'void %s(void) {}\n' $(NAMES) | $(CC) -shared -nostdlib -fPIC -o $@ -Wl,-soname,$(@F),--version-script=$@.map -x c -
