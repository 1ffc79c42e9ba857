# Builds the mock into $(OUT), against the headers in NVIDIA's wheels. `run` calls this.
OUT := ../../build/driver
NVIDIA := $(wildcard ../../.venv/lib/python3*/site-packages/nvidia)
INCLUDES := -isystem $(NVIDIA)/cuda_runtime/include -isystem $(NVIDIA)/cuda_profiler_api/include
FLAGS := -std=c++17 -fPIC -Wall -Wextra -frounding-math -ffp-contract=off $(INCLUDES)
OBJECTS := $(patsubst %.cpp,$(OUT)/%.o,$(wildcard api/*.cpp ptx/*.cpp)) $(OUT)/lacking.o

$(OUT)/libcuda.so.1: $(OBJECTS)
	$(CXX) -shared -Wl,-soname,libcuda.so.1,-Bsymbolic,-z,nodelete $^ -o $@ -ldl -lpthread

$(OUT)/%.o: %.cpp $(wildcard api/*.h ptx/*.h)
	mkdir -p $(@D)
	$(CXX) $(FLAGS) $(if $(filter ptx/%,$<),-O2,-O1) -c $< -o $@

# Every function of the driver gets a weak definition, which fails the test that calls it.
$(OUT)/lacking.o: Makefile
	mkdir -p $(@D)
	echo '#include <cudaProfiler.h>' | $(CXX) $(INCLUDES) -E -x c++ - | grep -o '\bcu[A-Z][A-Za-z0-9_]* *(' | sort -u \
	  | sed 's/\(\w*\).*/extern "C" __attribute__((weak)) int \1() { return mockLacks("\1"); }/' \
	  | sed '1i extern "C" int mockLacks(const char*);' | $(CXX) -fPIC -c -x c++ - -o $@
