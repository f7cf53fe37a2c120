#include "server/postgres.h"

extern "C" {
PG_MODULE_MAGIC;
}
