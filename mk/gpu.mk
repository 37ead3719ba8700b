# The tests on a real GPU. "make test" runs the same on a stand-in for its driver.

GPU := $(BUILD)/gpu
GPU_SOURCE := interop/testdata/gpu
GPU_CC = $(CC) -O2 -Wall -Wextra -Werror -pthread
GPU_LIBS := -libverbs $(BUILD)/stand-in/libcuda.so.1

.PHONY: gpu-kit test-gpu

gpu-kit: all ## put the GPU tests in build/gpu, for a machine that can build nothing
	mkdir -p $(GPU)/bin $(GPU)/lib $(BUILD)/stand-in
	cp -a $(BIN)/tcpverbs $(GPU)/bin && cp -a $(LIB) $(GPU)/lib && cp $(GPU_SOURCE)/run.sh $(GPU_SOURCE)/tensors.py $(GPU)
	$(GPU_CC) -shared -fPIC -Wl,-soname,libcuda.so.1 -o $(BUILD)/stand-in/libcuda.so.1 $(GPU_SOURCE)/standin.c
	$(GPU_CC) -o $(GPU)/gpu $(GPU_SOURCE)/gpu.c $(GPU_LIBS)
	$(GPU_CC) -o $(GPU)/speed $(GPU_SOURCE)/speed.c $(GPU_LIBS)
	$(GPU_CC) -shared -fPIC -o $(GPU)/tensors.so $(GPU_SOURCE)/tensors.c $(GPU_LIBS)

test-gpu: ## test on this machine's GPU; without Go, from a build/gpu that was made elsewhere
	@if command -v $(GO) >/dev/null; then scripts/install-packages build && $(MAKE) gpu-kit; fi
	$(GPU)/run.sh
