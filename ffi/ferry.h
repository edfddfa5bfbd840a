#ifndef FERRY_H
#define FERRY_H

/* Generated from src/api.rs by cbindgen. docs/testing.md says how to renew it. */

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * ferry's version, such as "0.1.0". The string is static.
 */
const char *ferry_version(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* FERRY_H */
