# On Debian or Ubuntu: apt-get install g++ pkg-config libgrpc++-dev libprotobuf-dev protobuf-compiler-grpc
BUILD ?= build
ROOT := ../../protos
PROTOS := $(filter-out %/worker.proto,$(wildcard $(ROOT)/octavo_api/v1/*.proto))
GENERATED := $(PROTOS:$(ROOT)/%.proto=%.pb.cc) octavo_api/v1/executor.grpc.pb.cc
PACKAGES := grpc++ protobuf

$(BUILD)/stream: stream.cc $(BUILD)/octavo.o
	$(CXX) -std=c++17 $(CXXFLAGS) -I $(BUILD) $^ $$(pkg-config --cflags --libs $(PACKAGES)) -o $@

$(BUILD)/octavo.o: $(PROTOS)
	mkdir -p $(BUILD)
	protoc -I $(ROOT) --cpp_out=$(BUILD) --grpc_out=$(BUILD) \
		--plugin=protoc-gen-grpc=$$(command -v grpc_cpp_plugin) $^
	cd $(BUILD) && $(CXX) -std=c++17 $(CXXFLAGS) -I . $$(pkg-config --cflags $(PACKAGES)) \
		-r $(GENERATED) -o octavo.o
