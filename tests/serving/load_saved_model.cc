// Runs exports through the loader that TF Serving uses, with no Python and no custom op.
// Each argument is a folder with `model`, and a TensorProto `in.NAME` for each input. It gets
// `out.NAME`.
#include <iostream>

#include "tensorflow/cc/saved_model/loader.h"
#include "tensorflow/core/framework/tensor.pb.h"

namespace tf = tensorflow;

void Check(const absl::Status& status) {
  if (status.ok()) return;
  std::cerr << status.ToString() << "\n";
  std::exit(1);
}

int main(int count, char** arguments) {
  for (int i = 1; i < count; ++i) {
    const std::string folder = arguments[i];
    tf::SavedModelBundle bundle;
    Check(tf::LoadSavedModel({}, {}, folder + "/model", {"serve"}, &bundle));
    const auto& signature = bundle.GetSignatures().at("serving_default");
    std::vector<std::pair<std::string, tf::Tensor>> feeds;
    tf::TensorProto proto;
    for (const auto& [name, input] : signature.inputs()) {
      Check(tf::ReadBinaryProto(tf::Env::Default(), folder + "/in." + name, &proto));
      if (!feeds.emplace_back(input.name(), tf::Tensor()).second.FromProto(proto)) return 1;
    }
    for (const auto& [name, output] : signature.outputs()) {
      std::vector<tf::Tensor> results;
      Check(bundle.session->Run(feeds, {output.name()}, {}, &results));
      results[0].AsProtoTensorContent(&proto);
      Check(tf::WriteBinaryProto(tf::Env::Default(), folder + "/out." + name, proto));
    }
  }
}
