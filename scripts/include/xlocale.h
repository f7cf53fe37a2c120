// The headers of conda-forge servers ask for this file, which glibc has folded into locale.h.
#include <locale.h>
