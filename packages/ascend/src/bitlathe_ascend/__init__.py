"""bitlathe's backend for Huawei Ascend NPUs."""
