// Stands in for the few NVML calls that PyTorch and the hook make, so that a trial never asks a real driver.
#include "machine.hpp"

using namespace gpusim;

namespace {

constexpr int kOk = 0, kNotSupported = 3, kNotFound = 6, kTooSmall = 7;
struct Memory { uint64_t total, free, used; };
struct MemoryV2 { unsigned version; uint64_t total, reserved, free, used; };
struct ProcessV1 { unsigned pid; uint64_t bytes; };
struct ProcessV2 { unsigned pid; uint64_t bytes; unsigned instance = -1, compute_instance = -1; };

// A handle is the GPU's index plus one.
Device gpu_of(uintptr_t handle) { return {int(handle) - 1}; }

template <class Test>
int find(uintptr_t* out, Test is_it) {
  auto machine = Machine::current();
  for (int gpu = 0; gpu < machine->count(); gpu++)
    if (is_it(*machine, gpu)) return *out = gpu + 1, kOk;
  return kNotFound;
}

template <class Row>
int list(uintptr_t handle, unsigned* count, Row* rows) {
  auto found = processes(*Machine::current(), gpu_of(handle));
  if (found.size() > std::exchange(*count, found.size())) return kTooSmall;
  for (auto& process : found) *rows++ = {process.pid, process.bytes};
  return kOk;
}

}  // namespace

extern "C" {

int nvmlInit() { return kOk; }
int nvmlInit_v2() { return kOk; }
int nvmlInitWithFlags() { return kOk; }
int nvmlShutdown() { return kOk; }
const char* nvmlErrorString() { return "not simulated"; }
int nvmlSystemGetCudaDriverVersion_v2(int* out) { return *out = 13000, kOk; }
int nvmlDeviceGetCount_v2(unsigned* out) { return *out = Machine::current()->count(), kOk; }
int nvmlDeviceGetHandleByIndex_v2(int index, uintptr_t* out) { return find(out, [&](auto&, int gpu) { return gpu == index; }); }
int nvmlDeviceGetHandleByUUID(const char* uuid, uintptr_t* out) {
  return find(out, [&](auto& machine, int gpu) { return machine.uuid({gpu}) == uuid; });
}
int nvmlDeviceGetHandleByPciBusId_v2(const char* id, uintptr_t* out) {
  unsigned bus = -1;
  sscanf(id, "%*x:%x", &bus);
  return find(out, [&](auto& machine, int gpu) { return machine.address(gpu).bus == bus; });
}
int nvmlDeviceGetUUID(uintptr_t handle, char* out, unsigned size) {
  return snprintf(out, size, "%s", Machine::current()->uuid(gpu_of(handle)).c_str()), kOk;
}
int nvmlDeviceGetMemoryInfo_v2(uintptr_t handle, MemoryV2* out) {
  auto machine = Machine::current();
  out->total = machine->bytes(gpu_of(handle), "memory_mib"), out->reserved = machine->bytes(gpu_of(handle), "reserved_mib");
  out->used = used_bytes(*machine, gpu_of(handle));
  return out->free = out->total - out->reserved - out->used, kOk;
}
int nvmlDeviceGetMemoryInfo(uintptr_t handle, Memory* out) {
  MemoryV2 memory;
  nvmlDeviceGetMemoryInfo_v2(handle, &memory);
  return *out = {memory.total, memory.free, memory.used + memory.reserved}, kOk;
}
int nvmlDeviceGetComputeRunningProcesses(uintptr_t handle, unsigned* count, ProcessV1* rows) { return list(handle, count, rows); }
int nvmlDeviceGetComputeRunningProcesses_v2(uintptr_t handle, unsigned* count, ProcessV2* rows) { return list(handle, count, rows); }
int nvmlDeviceGetNvLinkRemoteDeviceType() { return kNotSupported; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kNotSupported; }
int nvmlDeviceGetGpuFabricInfoV() { return kNotSupported; }

}  // extern "C"
