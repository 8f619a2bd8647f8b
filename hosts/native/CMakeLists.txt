# See docs/shipping.md. CMAKE_PREFIX_PATH must lead to QuickJS and zlib, if the system lacks them.
cmake_minimum_required(VERSION 3.20)
project(modelbay VERSION 0.1.0 LANGUAGES C)

set(TVM_PACKAGES "" CACHE PATH "The folder that holds the wheels' `tvm` and `tvm_ffi`")
set(QUICKJS_SOURCE "" CACHE PATH "QuickJS's sources, to compile in place of an installed library")
set(MODELBAY_SCRIPT "${CMAKE_CURRENT_SOURCE_DIR}/../js/dist/native.js" CACHE FILEPATH "")
if(NOT EXISTS "${MODELBAY_SCRIPT}")
  message(FATAL_ERROR "${MODELBAY_SCRIPT} is missing. In hosts/js, run: npm ci && npm run build")
endif()
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

set(anywhere REQUIRED NO_CMAKE_FIND_ROOT_PATH)
find_package(Threads REQUIRED)
find_package(ZLIB REQUIRED)
if(QUICKJS_SOURCE)
  set(sources cutils.c dtoa.c libregexp.c libunicode.c quickjs.c)
  list(TRANSFORM sources PREPEND "${QUICKJS_SOURCE}/")
  add_library(quickjs STATIC ${sources})
  set_target_properties(quickjs PROPERTIES POSITION_INDEPENDENT_CODE ON C_VISIBILITY_PRESET hidden)
  target_compile_definitions(quickjs PRIVATE _GNU_SOURCE CONFIG_VERSION="")
  target_compile_options(quickjs PRIVATE -fwrapv -w)
  set(QUICKJS quickjs)
  set(QUICKJS_INCLUDE "${QUICKJS_SOURCE}")
else()
  find_path(QUICKJS_INCLUDE quickjs.h PATH_SUFFIXES quickjs ${anywhere})
  find_library(QUICKJS quickjs PATH_SUFFIXES quickjs ${anywhere})
endif()
find_path(TVM_INCLUDE tvm/runtime/c_backend_api.h HINTS "${TVM_PACKAGES}/tvm/include" ${anywhere})
find_path(TVM_FFI_INCLUDE tvm/ffi/c_api.h HINTS "${TVM_PACKAGES}/tvm_ffi/include" ${anywhere})
find_library(TVM_RUNTIME tvm_runtime HINTS "${TVM_PACKAGES}/tvm/lib" ${anywhere})
find_library(TVM_FFI tvm_ffi HINTS "${TVM_PACKAGES}/tvm_ffi/lib" ${anywhere})

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${MODELBAY_SCRIPT}")
file(READ "${MODELBAY_SCRIPT}" script HEX)
string(REGEX REPLACE ".." "0x\\0," script "${script}")
file(CONFIGURE OUTPUT script.c CONTENT [[
#include <stddef.h>
const unsigned char modelbay_script[] = {@script@ 0};
const size_t modelbay_script_size = sizeof modelbay_script - 1;
]] @ONLY)

add_library(modelbay SHARED src/engine.c src/bindings.c "${CMAKE_CURRENT_BINARY_DIR}/script.c")
set_target_properties(modelbay PROPERTIES
  C_STANDARD 11 C_VISIBILITY_PRESET hidden PUBLIC_HEADER include/modelbay.h
  INSTALL_RPATH "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>")
target_compile_definitions(modelbay PRIVATE _GNU_SOURCE)
target_compile_options(modelbay PRIVATE -Wall -Wextra -Wno-unused-parameter)
target_include_directories(modelbay PUBLIC include)
target_include_directories(modelbay SYSTEM PRIVATE ${QUICKJS_INCLUDE} ${TVM_INCLUDE} ${TVM_FFI_INCLUDE})
target_link_libraries(modelbay PRIVATE
  ${QUICKJS} ${TVM_RUNTIME} ${TVM_FFI} ZLIB::ZLIB Threads::Threads m ${CMAKE_DL_LIBS})
if(NOT APPLE)
  target_link_options(modelbay PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
endif()

add_executable(chat examples/chat.c)
set_target_properties(chat PROPERTIES
  OUTPUT_NAME modelbay-chat INSTALL_RPATH "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>/../lib")
target_link_libraries(chat PRIVATE modelbay)

install(TARGETS modelbay chat LIBRARY DESTINATION lib PUBLIC_HEADER DESTINATION include)
install(FILES ${TVM_RUNTIME} ${TVM_FFI} DESTINATION lib)
