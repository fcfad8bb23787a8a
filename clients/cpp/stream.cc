// Prints an answer as it is written.

#include <grpcpp/grpcpp.h>

#include <cstdlib>
#include <iostream>

#include "octavo_api/v1/executor.grpc.pb.h"

namespace api = octavo_api::v1;

constexpr int kMaxMessageBytes = 16 << 20;

int main(int argc, char** argv) {
  if (argc < 3) {
    std::cerr << "usage: stream HOST:PORT QUESTION [MAX_TOKENS]\n";
    return 2;
  }
  grpc::ChannelArguments options;
  options.SetMaxReceiveMessageSize(kMaxMessageBytes);
  options.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  auto stub = api::Executor::NewStub(
      grpc::CreateCustomChannel(argv[1], grpc::InsecureChannelCredentials(), options));

  api::GenerateRequest request;
  api::ChatMessage* message = request.mutable_prompt()->mutable_chat()->add_messages();
  message->set_role("user");
  message->set_content(argv[2]);
  request.set_max_tokens(argc > 3 ? std::atoi(argv[3]) : 64);

  grpc::ClientContext context;
  auto reader = stub->GenerateStream(&context, request);
  for (api::GenerateResponse response; reader->Read(&response);) {
    for (const auto& output : response.outputs()) std::cout << output.text() << std::flush;
    if (response.has_usage()) {
      std::cout << "\n(" << response.usage().num_output_tokens() << " tokens)\n";
    }
  }
  const grpc::Status status = reader->Finish();
  if (!status.ok()) std::cerr << "error: " << status.error_message() << "\n";
  return status.ok() ? 0 : 1;
}
