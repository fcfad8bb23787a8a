// Prints an answer as it is written.

#include <grpcpp/grpcpp.h>

#include <cstdlib>
#include <fstream>
#include <iostream>
#include <string>

#include "octavo_api/v1/executor.grpc.pb.h"

namespace api = octavo_api::v1;

constexpr int kMaxMessageBytes = 16 << 20;

std::string Variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

// `tls_ca` turns TLS on. It names a PEM file, or is "public" for the public authorities.
std::shared_ptr<grpc::ChannelCredentials> Credentials(const std::string& tls_ca) {
  if (tls_ca.empty()) return grpc::InsecureChannelCredentials();
  grpc::SslCredentialsOptions tls;
  if (tls_ca != "public" && !std::getline(std::ifstream(tls_ca), tls.pem_root_certs, '\0')) {
    std::cerr << "error: cannot read " << tls_ca << "\n";
    std::exit(1);
  }
  return grpc::SslCredentials(tls);
}

int main(int argc, char** argv) {
  if (argc < 3) {
    std::cerr << "usage: stream HOST:PORT QUESTION [MAX_TOKENS]\n";
    return 2;
  }
  grpc::ChannelArguments options;
  options.SetMaxReceiveMessageSize(kMaxMessageBytes);
  options.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  auto stub = api::Executor::NewStub(
      grpc::CreateCustomChannel(argv[1], Credentials(Variable("OCTAVO_TLS_CA")), options));

  api::GenerateRequest request;
  api::ChatMessage* message = request.mutable_prompt()->mutable_chat()->add_messages();
  message->set_role("user");
  message->set_content(argv[2]);
  request.set_max_tokens(argc > 3 ? std::atoi(argv[3]) : 64);

  grpc::ClientContext context;
  if (const std::string key = Variable("OCTAVO_API_KEY"); !key.empty()) {
    context.AddMetadata("authorization", "Bearer " + key);
  }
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
