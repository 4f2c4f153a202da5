// Linked into the libraries of a released wheel. A recent GCC's headers call these, and the
// runtime of manylinux_2_28 lacks them. If another one appears, auditwheel gives a later tag.

#include <pthread.h>

#include <condition_variable>
#include <mutex>
#include <new>
#include <sstream>

#pragma GCC visibility push(hidden)

// glibc 2.32. It allows a shortcut, so false is always right.
char single_threaded asm("__libc_single_threaded") = 0;

void Construct(void* stream) asm(
    "_ZNSt7__cxx1118basic_stringstreamIcSt11char_traitsIcESaIcEEC1Ev");
void ThrowBadLength() asm("_ZSt28__throw_bad_array_new_lengthv");
void Wait(std::condition_variable* condition, std::unique_lock<std::mutex>& lock) asm(
    "_ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE");

// GCC 9.
void Construct(void* stream) { new (stream) std::stringstream(std::ios::in | std::ios::out); }

// GCC 11.
void ThrowBadLength() { throw std::bad_array_new_length(); }

// GCC 12 gave it a new version.
void Wait(std::condition_variable* condition, std::unique_lock<std::mutex>& lock) {
  pthread_cond_wait(condition->native_handle(), lock.mutex()->native_handle());
}

#pragma GCC visibility pop
