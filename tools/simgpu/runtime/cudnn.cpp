// cuDNN's batch norm and recurrent layers. `kernels/` takes convolutions before they come here.
#include <cudnn.h>
#include <dlfcn.h>

#include "runtime.h"

using namespace sim;

HANDLE(cudnnCreate)
NOTHING(cudnnSetStream)

KERNEL(cudnnBatchNormalizationForwardTrainingEx)
KERNEL(cudnnBatchNormalizationForwardInference)
KERNEL(cudnnBatchNormalizationBackwardEx)

API(cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize, Any, Any, Any, Any, Any, Any, Any,
    Any, size_t* size) {
  return *size = 0;
}

API(cudnnGetBatchNormalizationTrainingExReserveSpaceSize, Any, Any, Any, Any, Any, size_t* size) {
  return *size = 0;
}

API(cudnnGetBatchNormalizationBackwardExWorkspaceSize, Any, Any, Any, Any, Any, Any, Any, Any, Any,
    Any, size_t* size) {
  return *size = 0;
}

namespace {

// Where a recurrent layer's weights lie in one buffer: all matrices, and then all biases.
struct Rnn {
  cudnnDataType_t type;
  int gates, directions, inputs, hidden, layers;

  int width(int layer, int part) const {
    return part >= gates ? hidden : layer < directions ? inputs : hidden * directions;
  }

  size_t matrices_before(int layer, int part) const {
    size_t count = 0;
    for (int i = 0; i < layer * 2 * gates + part; i++) {
      count += hidden * width(i / (2 * gates), i % (2 * gates));
    }
    return count * itemsize();
  }

  size_t all_before(int layer, int part) const {
    return matrices_before(layers * directions, 0) +
           (layer * 2 * gates + part) * hidden * itemsize();
  }

  size_t itemsize() const {
    return type == CUDNN_DATA_DOUBLE ? 8 : type == CUDNN_DATA_FLOAT ? 4 : 2;
  }

  // Descriptors of tensors need no GPU, and are cuDNN's own.
  void describe(cudnnTensorDescriptor_t descriptor, int columns) const {
    static const auto set = reinterpret_cast<decltype(&cudnnSetTensorNdDescriptor)>(
        dlsym(dlopen("libcudnn.so.9", RTLD_LAZY), "cudnnSetTensorNdDescriptor"));
    const int sizes[] = {1, hidden, columns}, strides[] = {hidden * columns, columns, 1};
    set(descriptor, type, 3, sizes, strides);
  }
};

}  // namespace

API(cudnnCreateRNNDescriptor, Rnn** rnn) { return *rnn = new Rnn, 0; }
API(cudnnDestroyRNNDescriptor, Rnn* rnn) { return delete rnn, 0; }

API(cudnnSetRNNDescriptor_v8, Rnn* rnn, int, int cell, int, int direction, int,
    cudnnDataType_t type, int, int, int inputs, int hidden, int projected, int layers) {
  const int gates = cell == CUDNN_LSTM ? 4 : cell == CUDNN_GRU ? 3 : 1;
  *rnn = {type, gates, direction == CUDNN_BIDIRECTIONAL ? 2 : 1, inputs, hidden, layers};
  return projected == hidden ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_NOT_SUPPORTED;
}

API(cudnnGetRNNWeightSpaceSize, Any, Rnn* rnn, size_t* size) {
  return *size = rnn->all_before(rnn->layers * rnn->directions, 0), 0;
}

API(cudnnGetRNNWeightParams, Any, Rnn* rnn, int layer, size_t, char* weights, int part,
    cudnnTensorDescriptor_t matrix, char** matrix_at, cudnnTensorDescriptor_t bias,
    char** bias_at) {
  if (matrix) rnn->describe(matrix, rnn->width(layer, part));
  if (bias) rnn->describe(bias, 1);
  if (matrix_at) *matrix_at = weights + rnn->matrices_before(layer, part);
  if (bias_at) *bias_at = weights + rnn->all_before(layer, part);
  return 0;
}

API(cudnnGetRNNTempSpaceSizes, Any, Any, int, Any, size_t* workspace, size_t* reserve) {
  if (workspace) *workspace = 0;
  if (reserve) *reserve = 0;
  return 0;
}

HANDLE(cudnnCreateRNNDataDescriptor)
NOTHING(cudnnDestroyRNNDataDescriptor)
NOTHING(cudnnSetRNNDataDescriptor)
KERNEL(cudnnRNNForward)
KERNEL(cudnnRNNBackwardData_v8)
KERNEL(cudnnRNNBackwardWeights_v8)

HANDLE(cudnnCreateDropoutDescriptor)
NOTHING(cudnnDestroyDropoutDescriptor)
NOTHING(cudnnRestoreDropoutDescriptor)
API(cudnnDropoutGetStatesSize, Any, size_t* size) { return *size = sizeof(long), 0; }

// The state is its seed, so that an RNN's results depend on that.
API(cudnnSetDropoutDescriptor, Any, Any, float, long* state, size_t, long seed) {
  if (state) *state = seed;
  return 0;
}
