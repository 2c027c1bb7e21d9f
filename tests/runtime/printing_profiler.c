// An NVTX tool, attached as Nsight attaches its own, that prints each range.
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>
#include <stdio.h>
#include <string.h>

static nvtxDomainHandle_t create(const char* name) { return (nvtxDomainHandle_t)strdup(name); }

static int push(nvtxDomainHandle_t domain, const nvtxEventAttributes_t* range) {
  const int is_sound = range->size == sizeof(*range) && range->messageType == NVTX_MESSAGE_TYPE_ASCII;
  return dprintf(1, "push %s %s\n", (const char*)domain, is_sound ? range->message.ascii : "?");
}

static int pop(nvtxDomainHandle_t domain) { return dprintf(1, "pop %s\n", (const char*)domain); }

int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t get_table) {
  const NvtxExportTableCallbacks* callbacks = get_table(NVTX_ETID_CALLBACKS);
  NvtxFunctionTable table;
  unsigned size;
  if (!callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE2, &table, &size)) return 0;
  *table[NVTX_CBID_CORE2_DomainCreateA] = (NvtxFunctionPointer)create;
  *table[NVTX_CBID_CORE2_DomainRangePushEx] = (NvtxFunctionPointer)push;
  *table[NVTX_CBID_CORE2_DomainRangePop] = (NvtxFunctionPointer)pop;
  return 1;
}
